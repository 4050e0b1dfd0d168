"""A real model's logits for each token of some answers, which stand in for a head's."""

import itertools
import operator

import numpy as np

from harness.launch import DRAFT_MODEL
from starsd_vllm.protocol.vocabulary import Vocabulary

VOCAB_SIZE = 65536
NUM_RECORDED = 64


def vocabulary():
    return Vocabulary("recorded", {str(id_): id_ for id_ in range(VOCAB_SIZE)})


def record(model_name, traces, path):
    """The model's likeliest tokens after each token of each answer, by teacher forcing."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    assert model.config.vocab_size <= VOCAB_SIZE
    cache = DynamicCache()
    last = []
    found = []
    for prompt, output in traces:
        num_cached = len(list(itertools.takewhile(bool, map(operator.eq, last, prompt))))
        if num_cached < len(last):
            cache.crop(num_cached - len(last))
        new = torch.tensor([(last := prompt + output)[num_cached:]])
        with torch.no_grad():
            logits = model(new, past_key_values=cache, logits_to_keep=len(output)).logits[0]
        found.append(logits.log_softmax(-1).topk(NUM_RECORDED))
    log_probs, ids = (torch.cat(each).numpy() for each in zip(*found, strict=True))
    lengths = [(len(prompt), len(output)) for prompt, output in traces]
    np.savez_compressed(path, ids=ids.astype(np.int32), log_probs=log_probs, lengths=lengths)


def recording_of(path, traces, folder):
    """The file that has the draft model's drafts for this workload. It is made once."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{path.name.partition('.')[0]}-{len(traces)}.npz"
    if not (recording := folder / name).exists():
        record(DRAFT_MODEL, traces, recording)
    return recording


def read_recording(path):
    """For each trace: its prompt's length, the ids and their log-probabilities."""
    with np.load(path) as found:
        prompt_lens, answer_lens = found["lengths"].T
        parts = (np.split(found[name], answer_lens.cumsum()[:-1]) for name in ("ids", "log_probs"))
        return list(zip(prompt_lens.tolist(), *parts, strict=True))
