"""Records a real model's logits at each token of some answers, to stand in for a head's."""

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
    """Save the model's likeliest tokens after each token of each answer, by teacher forcing."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    assert model.config.vocab_size <= VOCAB_SIZE
    cache = DynamicCache()
    cached_text = []
    found = []
    for prompt, output in traces:
        num_cached = len(list(itertools.takewhile(bool, map(operator.eq, cached_text, prompt))))
        if num_cached < len(cached_text):
            cache.crop(num_cached - len(cached_text))
        cached_text = prompt + output
        new = torch.tensor([cached_text[num_cached:]])
        with torch.no_grad():
            logits = model(new, past_key_values=cache, logits_to_keep=len(output)).logits[0]
        found.append(logits.log_softmax(-1).topk(NUM_RECORDED))
    log_probs, ids = (torch.cat(each).numpy() for each in zip(*found, strict=True))
    lengths = [(len(prompt), len(output)) for prompt, output in traces]
    np.savez_compressed(path, ids=ids.astype(np.int32), log_probs=log_probs, lengths=lengths)


def recording_of(path, traces, folder):
    """Return the path of the draft model's recording for these traces, making it if necessary."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{path.name.partition('.')[0]}-{len(traces)}.npz"
    recording = folder / name
    if not recording.exists():
        record(DRAFT_MODEL, traces, recording)
    return recording


def read_recording(path):
    """Return each trace's prompt length, its recorded ids, and their log-probabilities."""
    with np.load(path) as found:
        prompt_lens, answer_lens = found["lengths"].T
        parts = (np.split(found[name], answer_lens.cumsum()[:-1]) for name in ("ids", "log_probs"))
        return list(zip(prompt_lens.tolist(), *parts, strict=True))
