"""Random adapters, and a comparison of an adapted pass with what they should give."""

import numpy as np
import torch
from torch.nn.functional import gelu

from starsd_vllm.learning.adapter import Adapter
from starsd_vllm.learning.bank import PLAIN, Bank, adapt
from starsd_vllm.learning.samples import Unconfirmed
from starsd_vllm.models.batch import Span, make_batch
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates
from tests.support.tiny_models import MAX_LEN, SLOTS, allocate


def random_adapter(output):
    *weights, favourites = Adapter.zeros(output)
    ids = torch.randperm(len(output))[: len(favourites)]
    return Adapter(*(0.2 * torch.randn_like(weight) for weight in weights), ids)


@torch.no_grad()
def adapted_error(model, runner, in_torch):
    """The mean error in a log-probability. Each row must be scored by the adapter at its place."""
    output = model.get_output_embeddings().weight
    allocate(runner)
    bank = Bank(output.to(runner.cache.device, torch.bfloat16), 4, in_torch=in_torch)
    adapters = {place: random_adapter(output) for place in (1, 3)}
    for place, adapter in adapters.items():
        bank[place] = adapter
    texts = [list(range(3 + i, 10 + 2 * i)) for i in range(4)]
    errors = []
    spans = [Span(text, 0, len(text), slot) for text, slot in zip(texts, SLOTS, strict=True)]
    batch = make_batch(spans, MAX_LEN)
    batch.logit_scales *= np.array([1, 1.2, 0.5, 1], np.float32)
    plain = Candidates(*(each[:, :NUM_CANDIDATES] for each in runner.launch(batch).result()))
    for places in ([3, PLAIN, 1, 3], [1, 1, 1, 1], [PLAIN] * 4):
        unconfirmed = Unconfirmed(output.shape[1])
        keys = np.array([5, 6, 7, 0])
        found = adapt(
            runner.launch_on_device(batch),
            batch.logit_scales,
            bank,
            np.array(places),
            unconfirmed,
            keys,
        ).result()
        is_kept, samples = unconfirmed.confirm(np.array([5, 6, 7, 8]), keys)
        assert is_kept.tolist() == [True, True, True, False]
        assert (samples["ids"] == plain.ids[:3]).all()
        assert (samples["served"] == found.ids[:3, 0]).all()
        for row, (text, place) in enumerate(zip(texts, places, strict=True)):
            if place == PLAIN:
                assert (found.ids[row] == plain.ids[row]).all()
                assert (found.probs[row] == plain.probs[row]).all()
                continue
            hidden = model(torch.tensor([text]), output_hidden_states=True).hidden_states[-1][0, -1]
            expected = _log_probs(
                hidden * batch.logit_scales[row], output, adapters[place], plain.ids[row]
            )
            errors += [*(np.log(found.probs[row]) - expected[found.ids[row]])[:3]]
            errors += [*(np.log(found.probs[row]) - np.sort(expected)[::-1][:8])[:3]]
            assert found.ids[row].tolist() != plain.ids[row].tolist()
            assert len(set(found.ids[row])) == 8
    return np.abs(errors).mean()


def _log_probs(hidden, output, adapter, candidates):
    plain = (output @ hidden).softmax(0)
    odds = plain * (output @ (gelu(hidden @ adapter.down + adapter.bias) @ adapter.up)).exp()
    scored = sorted({*candidates.tolist(), *adapter.favourites.tolist()})
    total = odds[scored].sum() + 1 - plain[candidates.tolist()].sum()
    expected = torch.full_like(plain, -torch.inf)
    expected[scored] = (odds[scored] / total).log()
    return expected.numpy()
