"""vLLM's `suffix` method at its defaults, for one engine. Its own kernels need a GPU.

tests/engine/test_overlap.py checks it against them, draft for draft. Only its hash differs.

Replays `suffix` in processes of its own, while our contenders are replayed beside it.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import operator
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from starsd_vllm.drafting.index import MULTIPLIERS
from starsd_vllm.errors import StarSDError
from starsd_vllm.evaluate.conversation import Spool
from starsd_vllm.evaluate.replay import Recording, record
from starsd_vllm.protocol.messages import MAX_DRAFT_LEN
from starsd_vllm.protocol.tokens import TOKEN_BYTES, pack, unpack
from starsd_vllm.sources.interface import preallocate

HASH_SHIFT = 32

DEPTH = 24
LEAD_IN = 3
CORPUS_TOKENS = 1 << 20
# A bucket holds the places that followed a key, one for each of the last WAYS answers.
WAYS = 8
KEY_LENGTHS = (2, 4)
NUM_BUCKETS = 1 << 19
# Its confidences are the shares that have passed at each place, for matches of each kind: from the
# history or the corpus, and of up to each of these lengths. The half-life is in steps.
MATCH_LENGTHS = (1, 2, 3, 4, 5, 6, 10, 20)
HALF_LIFE = 1024

_END = b"\xff" * TOKEN_BYTES  # of an answer
_CHARACTERS = (1 << 20) - 1  # no vocabulary is larger
# By place: the tokens that have passed, and all that were judged.
_Counts = tuple[list[int], list[int]]


class Suffix:
    def __init__(self) -> None:
        self._requests: dict[int, tuple[bytearray, int]] = {}
        self._texts: dict[int, str] = {}  # each history again, since text is searched faster
        self._corpus = bytearray(_END)
        self._num_dropped = 0
        self._num_answers = 0
        self._buckets = preallocate((NUM_BUCKETS, WAYS), np.uint32)
        self._num_steps = 0
        self._counts: dict[tuple[bool, int], _Counts] = {}
        self._last: dict[int, tuple[_Counts, int]] = {}  # each draft's kind, and its real tokens

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        """It knows no scopes, and no request can stay out of it."""
        packed = pack(prompt)
        self._requests[tag] = bytearray(packed), len(prompt)
        self._texts[tag] = _as_text(packed)

    def release(self, tag: int) -> None:
        history, prompt_len = self._requests.pop(tag)
        self._last.pop(tag, None)
        del self._texts[tag]
        text = history[max(0, prompt_len - LEAD_IN) * TOKEN_BYTES :]
        tokens = np.frombuffer(text, "<u4").astype(np.int64)
        first = self._num_dropped + len(self._corpus) // TOKEN_BYTES
        hashes = np.zeros_like(tokens)
        places = np.arange(first, first + len(tokens))
        for n, multiplier in enumerate(MULTIPLIERS[: max(KEY_LENGTHS)], 1):
            hashes[n:] += (tokens[:-n] + 1) * multiplier
            if n in KEY_LENGTHS:
                buckets = hashes[n:] >> HASH_SHIFT & NUM_BUCKETS - 1
                self._buckets[buckets, self._num_answers % WAYS] = places[n:]
        self._num_answers += 1
        self._corpus += text + _END
        excess = max(0, len(self._corpus) // TOKEN_BYTES - CORPUS_TOKENS)
        del self._corpus[: excess * TOKEN_BYTES]
        self._num_dropped += excess

    def propose(self, new_tokens: Mapping[int, list[int]], k: int) -> dict[int, list[int]]:
        self._observe(new_tokens)
        drafts = {}
        for tag, tokens in new_tokens.items():
            history = self._requests[tag][0]
            history += pack(tokens)
            text = self._texts.pop(tag)  # with no other reference, it grows in place
            text += "".join([chr(token & _CHARACTERS) for token in tokens])
            self._texts[tag] = text
            tail = history[-DEPTH * TOKEN_BYTES :]
            length, draft = _longest_match(history, text, tail, k)
            is_voted = False
            if length < DEPTH and (found := self._matches(tail, k)) and max(found)[0] > length:
                voted_length, voted = _vote(found)
                if is_voted := voted_length > length:
                    length = voted_length
                    draft = voted
            if (kind := (is_voted, bisect.bisect_left(MATCH_LENGTHS, length))) not in self._counts:
                self._counts[kind] = [0] * MAX_DRAFT_LEN, [0] * MAX_DRAFT_LEN
            self._last[tag] = self._counts[kind], len(draft)
            drafts[tag] = draft + unpack(tail[-TOKEN_BYTES:]) * (k - len(draft))
        return drafts

    def confidences(self, tag: int) -> list[float]:
        """One for each matched token of the draft. Those that only fill it up have none."""
        (passed, judged), size = self._last[tag]
        return [(passed[at] + 1) / (judged[at] + 2) for at in range(size)]

    def _observe(self, new_tokens: Mapping[int, list[int]]) -> None:
        for tag, tokens in new_tokens.items():
            if tag in self._last:
                (passed, judged), size = self._last[tag]
                for at in range(min(len(tokens), size)):
                    passed[at] += at < len(tokens) - 1
                    judged[at] += 1
        self._num_steps += 1
        if not self._num_steps % HALF_LIFE:
            for counts in (each for pair in self._counts.values() for each in pair):
                counts[:] = [count >> 1 for count in counts]

    def _matches(self, tail: bytearray, k: int) -> list[tuple[int, bytes]]:
        """Each one's length and what followed it, the newest first."""
        last = unpack(tail[-max(KEY_LENGTHS) * TOKEN_BYTES :])
        corpus = self._corpus
        places = set()
        terms = list(map(operator.mul, [token + 1 for token in reversed(last)], MULTIPLIERS))
        for n in KEY_LENGTHS:
            places.update(self._buckets[sum(terms[:n]) >> HASH_SHIFT & NUM_BUCKETS - 1].tolist())
        found = []
        for place in sorted(places, reverse=True):
            end = (place - self._num_dropped) * TOKEN_BYTES
            if end > 0 and (length := common_suffix(tail, corpus, end)) >= min(KEY_LENGTHS):
                following = corpus[end : end + k * TOKEN_BYTES]
                stop = following.find(_END)
                found.append(
                    (length, bytes(following if stop < 0 else following[: stop - stop % 4]))
                )
        return found


def _vote(found: list[tuple[int, bytes]]) -> tuple[int, list[int]]:
    """For each least length, the matches that reach it vote token by token. Most agreement wins."""
    texts = [(length, unpack(following)) for length, following in found]
    best: tuple[float, int, list[int]] = (0, 0, [])
    for least in {length for length, _ in texts}:
        voters = [tokens for length, tokens in texts if length >= least]
        at = 0
        num_votes = 0
        num_voters = len(voters)
        while voters.count(voters[0]) < len(voters):
            votes = [tokens[at] for tokens in voters if len(tokens) > at]
            winner = [max(votes, key=votes.count)]
            voters = [tokens for tokens in voters if tokens[at : at + 1] == winner]
            at = at + 1
            num_votes = num_votes + len(voters)
        num_votes += len(voters) * (len(voters[0]) - at)
        best = max(best, (num_votes / num_voters, least, voters[0]))
    return best[1:]


def _as_text(packed: bytes) -> str:
    characters = np.frombuffer(packed, "<u4") & np.uint32(_CHARACTERS)
    return str(characters.astype("<u4").tobytes(), "utf-32-le", "surrogatepass")


def _longest_match(history: bytearray, text: str, tail: bytearray, k: int) -> tuple[int, list[int]]:
    """Each search goes on backwards, for one token more than the last one found."""
    length = 0
    end = len(text)
    while length < min(DEPTH, end) and (at := text.rfind(text[-length - 1 :], 0, end - 1)) >= 0:
        end = at + length + 1
        length = max(length + 1, common_suffix(tail, history, end * TOKEN_BYTES))
    return length, unpack(history[end * TOKEN_BYTES : (end + k) * TOKEN_BYTES])


def common_suffix(tail: bytes | bytearray, text: bytearray, end: int) -> int:
    """How many of the tail's last tokens come just before byte `end` of the text."""
    size = min(len(tail), end)
    # Read this way, the last token is the lowest digits.
    difference = int.from_bytes(tail[-size:], "big") ^ int.from_bytes(text[end - size : end], "big")
    num_bits = (difference & -difference).bit_length() - 1 if difference else 8 * size
    return num_bits // (8 * TOKEN_BYTES)


MAX_PROCESSES = 2  # each takes 20 MiB for an engine
# A shorter log is replayed before a process would have started.
MIN_TOKENS_FOR_PROCESSES = 20_000


class Fleet(NamedTuple):
    num_engines: int
    routing: str


@contextlib.contextmanager
def replaying_suffix(
    traffic: Spool, fleets: Sequence[Fleet], at_once: int
) -> Iterator[Callable[[Fleet], Recording]]:
    """Yields a function that gives a fleet's recording, and makes it if no process has begun to.

    The processes begin with the first fleet, so ask for the last one first.
    """
    if traffic.num_answer_tokens < MIN_TOKENS_FOR_PROCESSES:
        yield lambda fleet: _record(traffic, fleet, at_once)
        return
    processes = list[subprocess.Popen[bytes]]()
    lock = threading.Lock()

    def in_a_process(fleet: Fleet) -> Recording:
        pipe = subprocess.PIPE
        command = [sys.executable, "-m", __name__]
        with lock:
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, pass_fds=[traffic.objects.fd]
            )
            processes.append(process)
        output, _ = process.communicate(pickle.dumps((traffic, fleet, at_once)))
        if process.returncode:
            raise StarSDError(f"the replay of suffix ended with status {process.returncode}.")
        recording: Recording = pickle.loads(output)
        return recording

    with ThreadPoolExecutor(min(MAX_PROCESSES, max((os.cpu_count() or 1) - 1, 1))) as pool:
        futures = {fleet: pool.submit(in_a_process, fleet) for fleet in fleets}

        def recording_of(fleet: Fleet) -> Recording:
            future = futures.pop(fleet)
            return _record(traffic, fleet, at_once) if future.cancel() else future.result()

        try:
            yield recording_of
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            with lock:
                for process in processes:
                    process.kill()


def _record(traffic: Spool, fleet: Fleet, at_once: int) -> Recording:
    engines = [Suffix() for _ in range(fleet.num_engines)]
    recording = record(traffic, engines, at_once, fleet.routing, lambda part: None)
    return dataclasses.replace(recording, is_ours=False)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):  # the command has ended too
        pickle.dump(_record(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
