"""A model of vLLM's `suffix` method at its defaults, which is the rival that needs no model.

vLLM's own kernels need a GPU. tests/engine/test_overlap.py checks `Suffix` against them, draft for
draft. Only the hash function differs.

`suffix` matches the last tokens of a request's history against two texts. One is the history
itself, where the longest match gives the draft. The other is the *corpus*, which holds the answers
that this engine has finished. There several matches vote, and their draft is taken if they are
longer than the match in the history.

Each engine has a corpus of its own, so the drafts depend on the number of engines and on their
router, and each such fleet needs a replay of its own. `replaying_suffix` runs those replays in
other processes, while the caller replays our contenders. Those processes run this module.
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

# A match is compared over at most this many tokens.
DEPTH = 24
# An answer enters the corpus with this many of its prompt's last tokens.
LEAD_IN = 3
# The corpus drops its oldest tokens beyond this many.
CORPUS_TOKENS = 1 << 20

# The corpus is indexed by n-grams of these lengths. An n-gram's bucket holds WAYS positions in the
# corpus, each of a token that followed such an n-gram. Successive answers write to the ways in
# turn, so each of the last WAYS answers has one position in the bucket, if it had the n-gram.
KEY_LENGTHS = (2, 4)
WAYS = 8
NUM_BUCKETS = 1 << 19
HASH_SHIFT = 32  # A hash's bits from this one upwards choose its bucket.

# A draft's confidences are the acceptance rates that drafts of its kind have had at each position.
# A kind is where the match was found, in the history or the corpus, and the first of these lengths
# that it does not exceed. All the counts are halved after every HALF_LIFE steps.
MATCH_LENGTHS = (1, 2, 3, 4, 5, 6, 10, 20)
HALF_LIFE = 1024

# At most this many replays run in other processes at a time. Each takes 20 MiB for an engine.
MAX_PROCESSES = 2
# A shorter log is replayed in less time than a process takes to start.
MIN_TOKENS_FOR_PROCESSES = 20_000

# Follows each answer in the corpus.
_END = b"\xff" * TOKEN_BYTES
# Makes a token id a valid code point. No vocabulary has larger ids.
_CODE_POINT_MASK = (1 << 20) - 1
# For each position of a draft: how many tokens were accepted, and how many were judged.
_Counts = tuple[list[int], list[int]]


class Suffix:
    """`suffix` in one engine, as a `Proposer`."""

    def __init__(self) -> None:
        # By tag: the packed history, and the length of the prompt.
        self._requests: dict[int, tuple[bytearray, int]] = {}
        # By tag: the history again, with a character for each token. A string is searched faster.
        self._texts: dict[int, str] = {}
        # By tag: the counts for the last draft's kind, and that draft's length without padding.
        self._last_drafts: dict[int, tuple[_Counts, int]] = {}

        self._corpus = bytearray(_END)
        self._num_dropped = 0  # tokens, which the positions in the buckets still count
        self._num_answers = 0
        self._buckets = preallocate((NUM_BUCKETS, WAYS), np.uint32)

        self._num_steps = 0
        self._counts: dict[tuple[bool, int], _Counts] = {}  # by the kind of draft

    def open(self, tag: int, prompt: Sequence[int], /, **options: Any) -> None:
        """The options are ignored, since `suffix` has no scopes and no request can opt out."""
        packed = pack(prompt)
        self._requests[tag] = bytearray(packed), len(prompt)
        self._texts[tag] = _as_text(packed)

    def propose(self, new_tokens: Mapping[int, list[int]], k: int) -> dict[int, list[int]]:
        self._count_accepted(new_tokens)
        drafts = {}
        for tag, tokens in new_tokens.items():
            history, _ = self._requests[tag]
            history += pack(tokens)
            text = self._texts.pop(tag)  # A string with no other reference grows without a copy.
            text += "".join([chr(token & _CODE_POINT_MASK) for token in tokens])
            self._texts[tag] = text

            tail = history[-DEPTH * TOKEN_BYTES :]
            match_len, draft = _longest_match(history, text, tail, k)
            is_from_corpus = False
            matches = self._corpus_matches(tail, k) if match_len < DEPTH else None
            if matches and max(matches)[0] > match_len:
                voted_len, voted_draft = _vote(matches)
                if voted_len > match_len:
                    is_from_corpus = True
                    match_len = voted_len
                    draft = voted_draft

            kind = is_from_corpus, bisect.bisect_left(MATCH_LENGTHS, match_len)
            if kind not in self._counts:
                self._counts[kind] = [0] * MAX_DRAFT_LEN, [0] * MAX_DRAFT_LEN
            self._last_drafts[tag] = self._counts[kind], len(draft)
            # A short draft is padded with the history's last token.
            drafts[tag] = draft + unpack(tail[-TOKEN_BYTES:]) * (k - len(draft))
        return drafts

    def confidences(self, tag: int) -> list[float]:
        """One confidence for each token of the last draft, except for its padding."""
        (accepted, judged), draft_len = self._last_drafts[tag]
        return [(accepted[position] + 1) / (judged[position] + 2) for position in range(draft_len)]

    def release(self, tag: int) -> None:
        """End a request, and add its answer to the corpus."""
        history, prompt_len = self._requests.pop(tag)
        self._last_drafts.pop(tag, None)
        del self._texts[tag]
        self._add_to_corpus(history[max(0, prompt_len - LEAD_IN) * TOKEN_BYTES :])

    def _add_to_corpus(self, answer: bytearray) -> None:
        tokens = np.frombuffer(answer, "<u4").astype(np.int64)
        first = self._num_dropped + len(self._corpus) // TOKEN_BYTES
        positions = np.arange(first, first + len(tokens))
        # After round n, hashes[i] is the hash of the n tokens before token i.
        hashes = np.zeros_like(tokens)
        for n, multiplier in enumerate(MULTIPLIERS[: max(KEY_LENGTHS)], 1):
            hashes[n:] += (tokens[:-n] + 1) * multiplier
            if n in KEY_LENGTHS:
                buckets = (hashes[n:] >> HASH_SHIFT) & (NUM_BUCKETS - 1)
                self._buckets[buckets, self._num_answers % WAYS] = positions[n:]
        self._num_answers += 1
        self._corpus += answer + _END
        excess = max(0, len(self._corpus) // TOKEN_BYTES - CORPUS_TOKENS)
        del self._corpus[: excess * TOKEN_BYTES]
        self._num_dropped += excess

    def _count_accepted(self, new_tokens: Mapping[int, list[int]]) -> None:
        """Count how the last drafts fared. All but the last of a step's tokens were accepted."""
        for tag, tokens in new_tokens.items():
            if tag in self._last_drafts:
                (accepted, judged), draft_len = self._last_drafts[tag]
                for position in range(min(len(tokens), draft_len)):
                    accepted[position] += position < len(tokens) - 1
                    judged[position] += 1
        self._num_steps += 1
        if self._num_steps % HALF_LIFE == 0:
            for pair in self._counts.values():
                for counts in pair:
                    counts[:] = [count >> 1 for count in counts]

    def _corpus_matches(self, tail: bytearray, k: int) -> list[tuple[int, bytes]]:
        """Each match's length, and up to k packed tokens that followed it. The newest is first."""
        last = unpack(tail[-max(KEY_LENGTHS) * TOKEN_BYTES :])
        corpus = self._corpus
        positions = set()
        terms = list(map(operator.mul, [token + 1 for token in reversed(last)], MULTIPLIERS))
        for n in KEY_LENGTHS:
            bucket = (sum(terms[:n]) >> HASH_SHIFT) & (NUM_BUCKETS - 1)
            positions.update(self._buckets[bucket].tolist())
        matches = []
        for position in sorted(positions, reverse=True):
            end = (position - self._num_dropped) * TOKEN_BYTES
            if end <= 0:  # The way is empty, or its text has been dropped.
                continue
            length = common_suffix(tail, corpus, end)
            if length < min(KEY_LENGTHS):
                continue
            following = corpus[end : end + k * TOKEN_BYTES]
            stop = following.find(_END)
            if stop >= 0:
                following = following[: stop - stop % TOKEN_BYTES]
            matches.append((length, bytes(following)))
        return matches


def _vote(matches: list[tuple[int, bytes]]) -> tuple[int, list[int]]:
    """Choose a draft from the corpus's matches. Return the length that its voters reach, and it.

    There is a ballot for each length, among the matches that are at least that long. They vote
    token by token, and those that lose drop out. The ballot with the most winning votes for each
    voter gives the draft.
    """
    continuations = [(length, unpack(following)) for length, following in matches]
    best: tuple[float, int, list[int]] = (0, 0, [])
    for min_length in {length for length, _ in continuations}:
        voters = [tokens for length, tokens in continuations if length >= min_length]
        num_voters = len(voters)
        num_votes = 0
        position = 0
        while voters.count(voters[0]) < len(voters):
            votes = [tokens[position] for tokens in voters if len(tokens) > position]
            winner = [max(votes, key=votes.count)]
            voters = [tokens for tokens in voters if tokens[position : position + 1] == winner]
            position += 1
            num_votes += len(voters)
        # The voters that are left agree on all their remaining tokens.
        num_votes += len(voters) * (len(voters[0]) - position)
        best = max(best, (num_votes / num_voters, min_length, voters[0]))
    return best[1:]


def _as_text(packed: bytes) -> str:
    """Make a string with one character for each token."""
    characters = np.frombuffer(packed, "<u4") & np.uint32(_CODE_POINT_MASK)
    return str(characters.astype("<u4").tobytes(), "utf-32-le", "surrogatepass")


def _longest_match(history: bytearray, text: str, tail: bytearray, k: int) -> tuple[int, list[int]]:
    """Find the latest of the longest matches in the history itself.

    Return its length, and up to k tokens that followed it. Each search goes on backwards from the
    last match, and asks for one token more than that match had.
    """
    length = 0
    end = len(text)
    while length < min(DEPTH, end):
        start = text.rfind(text[-length - 1 :], 0, end - 1)
        if start < 0:
            break
        end = start + length + 1
        length = max(length + 1, common_suffix(tail, history, end * TOKEN_BYTES))
    return length, unpack(history[end * TOKEN_BYTES : (end + k) * TOKEN_BYTES])


def common_suffix(tail: bytes | bytearray, text: bytearray, end: int) -> int:
    """How many of the tail's last tokens come just before byte `end` of the packed text."""
    size = min(len(tail), end)
    # In a big-endian number the last token is the lowest bits. So the trailing zeros of the
    # difference are the bits that the two texts end with in common.
    difference = int.from_bytes(tail[-size:], "big") ^ int.from_bytes(text[end - size : end], "big")
    num_bits = (difference & -difference).bit_length() - 1 if difference else 8 * size
    return num_bits // (8 * TOKEN_BYTES)


class RoutedFleet(NamedTuple):
    """A number of engines, and the kind of router that spreads conversations over them."""

    num_engines: int
    routing: str


@contextlib.contextmanager
def replaying_suffix(
    traffic: Spool, fleets: Sequence[RoutedFleet], at_once: int
) -> Iterator[Callable[[RoutedFleet], Recording]]:
    """Replay `suffix` on each fleet in the background. Yield a function that gives a recording.

    That function may be called once for each fleet. If no process has begun on the fleet, it runs
    the replay itself. The processes begin with the first fleet, so ask for the last one first.
    """
    if traffic.num_answer_tokens < MIN_TOKENS_FOR_PROCESSES:
        yield lambda fleet: _record(traffic, fleet, at_once)
        return
    processes = list[subprocess.Popen[bytes]]()
    lock = threading.Lock()

    def record_in_a_process(fleet: RoutedFleet) -> Recording:
        with lock:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[traffic.objects.fd],
            )
            processes.append(process)
        output, _ = process.communicate(pickle.dumps((traffic, fleet, at_once)))
        if process.returncode:
            raise StarSDError(f"the replay of suffix ended with status {process.returncode}.")
        recording: Recording = pickle.loads(output)
        return recording

    num_other_cores = max((os.cpu_count() or 1) - 1, 1)
    with ThreadPoolExecutor(min(MAX_PROCESSES, num_other_cores)) as pool:
        futures = {fleet: pool.submit(record_in_a_process, fleet) for fleet in fleets}

        def recording_of(fleet: RoutedFleet) -> Recording:
            future = futures.pop(fleet)
            if future.cancel():
                return _record(traffic, fleet, at_once)
            return future.result()

        try:
            yield recording_of
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            with lock:
                for process in processes:
                    process.kill()


def _record(traffic: Spool, fleet: RoutedFleet, at_once: int) -> Recording:
    engines = [Suffix() for _ in range(fleet.num_engines)]
    recording = record(traffic, engines, at_once, fleet.routing, progress=lambda part: None)
    return dataclasses.replace(recording, is_ours=False)


def _main() -> None:
    """Run one replay for `replaying_suffix`, with pickles on standard input and output."""
    # Either exception means that the command that started this process has ended too.
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        traffic, fleet, at_once = pickle.load(sys.stdin.buffer)
        pickle.dump(_record(traffic, fleet, at_once), sys.stdout.buffer)


if __name__ == "__main__":
    _main()
