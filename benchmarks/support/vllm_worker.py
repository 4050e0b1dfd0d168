"""The process behind a `Contender`. It runs in the environment of the vLLM under test."""

import collections
import itertools
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection

from starsd_vllm.protocol.tokens import unpack

COUNTERS = {
    "accepted_tokens": "vllm:spec_decode_num_accepted_tokens",
    "cached_prompt_tokens": "vllm:prefix_cache_hits",
    "preemptions": "vllm:num_preemptions",
}


def generate(llm, prompt, max_tokens):
    """Generate the model's own greedy answer, and time it."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    started = time.perf_counter()
    [output] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return {"seconds": time.perf_counter() - started, "output": list(output.outputs[0].token_ids)}


def replay(llm, conversations, concurrency):
    """Give the recorded answers of whole conversations, of which `concurrency` run at a time."""
    before = _counters(llm)
    started = time.perf_counter()
    totals = _Replay(llm.llm_engine, conversations).run(concurrency)
    seconds = time.perf_counter() - started
    counted = {name: value - before[name] for name, value in _counters(llm).items()}
    return {"seconds": seconds, **totals, **counted}


class _Replay:
    """Replays conversations. A turn begins once all choices of the previous turn have ended."""

    _request_ids = map(str, itertools.count())

    def __init__(self, engine, conversations):
        self._engine = engine
        self._waiting = (conversation.turns() for conversation in conversations)
        self._running = {}  # By request id: its conversation's later turns, and its answer.
        self._num_choices = collections.Counter()  # Those still running, by conversation.
        self._totals = collections.Counter(answers=0, answer_tokens=0, prompt_tokens=0)

    def run(self, concurrency):
        for turns in itertools.islice(self._waiting, concurrency):
            self._begin_next_turn(turns)
        while self._running:
            for output in self._engine.step():
                if output.finished:
                    self._finish(output)
        return dict(self._totals)

    def _begin_next_turn(self, turns):
        """Begin this conversation's next turn, or else the next conversation."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        turn = next(turns, None)
        if turn is None:
            following = next(self._waiting, None)
            if following is not None:
                self._begin_next_turn(following)
            return
        prompt = unpack(turn.prompt)
        for answer in map(unpack, turn.outputs):
            params = SamplingParams(
                temperature=0,
                max_tokens=len(answer),
                trace_decode_token_ids=answer,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            request_id = next(self._request_ids)
            self._engine.add_request(request_id, {"prompt_token_ids": prompt}, params)
            self._running[request_id] = (turns, answer)
            self._num_choices[turns] += 1
            self._totals.update(answers=1, answer_tokens=len(answer), prompt_tokens=len(prompt))

    def _finish(self, output):
        turns, answer = self._running.pop(output.request_id)
        if list(output.outputs[0].token_ids) != answer:
            raise RuntimeError("The engine did not give the recorded answer.")
        self._num_choices[turns] -= 1
        if not self._num_choices[turns]:
            del self._num_choices[turns]
            self._begin_next_turn(turns)


def _counters(llm):
    metrics = llm.get_metrics()
    return {
        name: sum(metric.value for metric in metrics if metric.name == vllms_name)
        for name, vllms_name in COUNTERS.items()
    }


def main(pipe):
    llm_arguments = pipe.recv()
    from vllm import LLM

    llm = LLM(**llm_arguments)
    jobs = {"generate": generate, "replay": replay}
    while True:
        job, arguments = pipe.recv()
        pipe.send(jobs[job](llm, **arguments))


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])))
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        # An ordinary exit would wait for vLLM's processes. They are all in this one's group.
        os.killpg(os.getpid(), signal.SIGKILL)
