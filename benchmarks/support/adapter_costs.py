"""Measures what `--learn` costs on a device: an adapter in a pass, and a slice of training."""

import collections
import time
from dataclasses import replace

import numpy as np
import torch

from starsd_vllm.learning.bank import PLAIN, adapt
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.learning.trainer import Workspace
from starsd_vllm.learning.training import BATCH_SIZE, Training
from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.paths import build_model

CONTEXT = 128
NUM_ADAPTERS = 16


def timed(function, device):
    """Call a function, and return the seconds until the device has finished, and the result."""
    started = time.perf_counter()
    result = function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def adapter_costs(model, settings, sizes, num_rounds):
    """Time passes of each size with 0, 1 and NUM_ADAPTERS adapters, and then time training.

    The adapters are trained on random answers, which takes as long as on any others.
    """
    workspace = Workspace(model, settings.device, NUM_ADAPTERS)
    rng = np.random.default_rng(0)
    cached = build_model(model, list(range(60)), replace(settings, max_model_len=CONTEXT))
    assert cached.profile.num_slots >= max(sizes)
    unconfirmed = Unconfirmed(workspace.base.hidden_size)
    vocab_size = workspace.base.vocab_size
    figures = {}
    for bank_index in range(NUM_ADAPTERS):
        favourites = rng.permutation(vocab_size)[: len(workspace.bank[bank_index].favourites)]
        workspace.bank[bank_index] = (
            workspace.trainers[0].candidate()._replace(favourites=torch.tensor(favourites))
        )

    def run(size, num_adapters):
        texts = rng.integers(vocab_size, size=(size, CONTEXT))
        spans = [Span(text, CONTEXT - 1, CONTEXT, slot) for slot, text in enumerate(texts)]
        batch = make_batch(spans, CONTEXT)
        if not num_adapters:
            return timed(lambda: cached.launch(batch).result(), settings.device)[0]
        bank_indices = np.arange(size) % num_adapters
        keys = 1 + np.arange(size)

        def adapted_pass():
            found = cached.launch_on_device(batch)
            return adapt(
                found, batch.logit_scales, workspace.bank, bank_indices, unconfirmed, keys
            ).result()

        return timed(adapted_pass, settings.device)[0]

    for size in sizes:
        rounds = np.array([[run(size, n) for n in (0, 1, NUM_ADAPTERS)] for _ in range(num_rounds)])
        _, one, many = np.median(rounds / rounds[:, :1], axis=0)
        figures[f"{size} rows"] = {
            "pass_ms": 1e3 * np.median(rounds[:, 0]),
            "one_adapter": one,
            "many_adapters": many,
        }

    training = Training(workspace, 0)
    slices = collections.defaultdict(list)
    for _ in range(num_rounds + 1):
        keys = 1 + np.arange(BATCH_SIZE) % max(sizes)
        training.add(unconfirmed.confirm(keys, rng.integers(vocab_size, size=BATCH_SIZE))[1])
        training_step = training.training_step(PLAIN)
        times = []
        goes_on = True
        while goes_on:
            seconds, goes_on = timed(
                lambda own=training_step: next(own, 0) is None, settings.device
            )
            times.append(1e3 * seconds)
        slices[len(times)].append(times)
    # Steps differ in their number of slices, so only those with the commonest number are compared.
    usual = np.median(max(slices.values(), key=len), axis=0)
    figures["training"] = {
        "slice_ms": np.median(usual),
        "longest_slice_ms": usual.max(),
        "us_per_token": 1e3 * usual.sum() / BATCH_SIZE,
    }
    return figures
