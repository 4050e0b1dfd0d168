"""A simulated GPU that gives a real model's recorded drafts, and the workload that suits it."""

import itertools
import operator

import numpy as np

from harness.launch import DRAFT_MODEL
from starsd_vllm.evaluate.conversation import Trace
from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.models.interface import NUM_CANDIDATES, Candidates, Profile
from starsd_vllm.protocol.vocabulary import Vocabulary

FIXED_S, TOKEN_S = 0.002, 0.000004
VOCAB_SIZE = 65536
NUM_PAGES, MAX_LEN, NUM_RECORDED = 1 << 17, 4096, 64


def vocabulary():
    return Vocabulary("recorded", {str(id_): id_ for id_ in range(VOCAB_SIZE)})


def record(model_name, traces, path):
    """The model's likeliest tokens after each token of each answer, by teacher forcing."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    assert model.config.vocab_size <= VOCAB_SIZE
    cache, last, found = DynamicCache(), [], []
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


def in_lap(traces, number, lap):
    """Each lap shifts all ids by an amount of its own.

    A prompt's first two ids are replaced by its trace's number and the shift, for the device.
    """
    shift = lap * 7919 % VOCAB_SIZE
    prompt, output = ((np.add(ids, shift) % VOCAB_SIZE).tolist() for ids in traces[number])
    return Trace([number, shift, *prompt[2:]], output)


class RecordedDevice:
    """A guess that has left its trace goes on with the trace's drafts. No target accepts those."""

    def __init__(self, path, clock):
        from starsd_vllm.sources.paged.source import MIN_TEMPERATURE

        shape = (len(traces := read_recording(path)), MAX_LEN, NUM_CANDIDATES)
        self._ids, self._probs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        for number, (start, ids, log_probs) in enumerate(traces):
            odds, at = np.exp(log_probs / MIN_TEMPERATURE), (number, slice(start, start + len(ids)))
            self._ids[at] = ids[:, :NUM_CANDIDATES]
            self._probs[at] = odds[:, :NUM_CANDIDATES] / odds.sum(1, keepdims=True)
        self._clock, times = clock, (FIXED_S, TOKEN_S)
        self.profile = Profile(NUM_PAGES, MAX_LEN, VOCAB_SIZE, True, *times, "cuda", "recorded")
        self._cache = np.zeros((NUM_PAGES, PAGE_SIZE), np.int32)

    def launch(self, batch):
        seconds = self.profile.fixed_s + len(batch.token_ids) * self.profile.token_s
        self.done_at = self._clock() + seconds
        self._cache[batch.copies[1]] = self._cache[batch.copies[0]]
        self._cache.reshape(-1)[batch.slots] = batch.token_ids
        places = batch.indices[batch.logit_indices]
        numbers, shifts = self._cache[batch.page_table[: len(places), 0], :2].T
        ids = (self._ids[numbers, places] + shifts[:, None]) % VOCAB_SIZE
        self._result = Candidates(ids, self._probs[numbers, places])
        return self

    def is_done(self):
        return self._clock() >= self.done_at

    def result(self):
        return self._result
