"""Times one forward pass of the draft model in our service, in `transformers` and in llama.cpp.

Nothing is replayed or simulated. Our time includes the service's scheduler and the coding of its
messages. The "floor" is the time of our pass's linear layers alone. A row has 128 tokens of context
unless it is called long, and a prompt has 512. The contenders take turns, and each figure is the
median of the rounds.
"""

import itertools
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.support import llama_cpp
from benchmarks.support.common import CPUS, DRAFT_MODEL, arguments, save, show
from benchmarks.support.shapes import SHAPES, random_model
from starsd_vllm.models.loading import settings_for
from starsd_vllm.models.paths import build_model
from starsd_vllm.models.self_check import SAMPLE_TEXT
from starsd_vllm.protocol import codec, columns
from starsd_vllm.protocol.messages import VERSION, Hello, Open, Step
from starsd_vllm.protocol.tokens import pack
from starsd_vllm.protocol.vocabulary import Vocabulary
from starsd_vllm.service.core import Core
from starsd_vllm.service.options import ServiceOptions
from starsd_vllm.sources.model import ModelSource

CONTEXT_LEN = 128
PROMPT_LEN = 512
STEPS = 16


class OurService:
    """The service's core without sockets. It decodes a message, runs passes and encodes replies."""

    def __init__(self, model, sample, options):
        self.model = build_model(model, sample, settings_for(options))
        self._sample = sample
        vocabulary = Vocabulary("any", {"token": 0})
        self._core = Core({"any": ModelSource(self.model, vocabulary, options)}, options)
        self._serve(Hello(VERSION, b"engine 1", "", 1, "", vocabulary.fingerprint()))

    def _serve(self, request):
        """Handle one message until no work is left, and return the seconds that this took."""
        frame = codec.encode(request)
        started = time.perf_counter()
        self._core.receive(b"", "", [frame], started)
        while self._core.launch(time.perf_counter()):
            while self._core.launched_at is not None:
                self._core.collect(time.perf_counter())
            for _, message in self._core.take_messages(time.perf_counter()):
                codec.encode(message)
        return time.perf_counter() - started

    def read(self, contexts):
        """Open a session for each context length, and return the seconds that this took.

        A long context is prefilled only once. Later calls reuse it from the prefix cache.
        """
        opens = [
            Open(row, pack(self._text(row, length)), 0, length if length > PROMPT_LEN else 0, 0)
            for row, length in enumerate(contexts)
        ]
        return self._serve(Step(releases=list(range(64)), opens=opens))

    def _text(self, row, length):
        """Each row begins with a token of its own, so that no two share a slot of the cache."""
        return [100 + row, *itertools.islice(itertools.cycle(self._sample), length - 1)]

    def step(self, contexts):
        """Return the mean seconds of a pass that drafts one token after each of these contexts."""
        self.read(contexts)
        count = len(contexts)
        updates = columns.write_updates(range(count), contexts, [b""] * count, [None] * count)
        return self._serve(Step(updates=updates, k=STEPS, due_s=1e6)) / STEPS

    def floor(self):
        """Return the seconds that the linear layers of the last pass take by themselves."""
        started = time.perf_counter()
        for _ in range(STEPS):
            self.model.runner.repeat_linear_layers()
        return (time.perf_counter() - started) / STEPS


@torch.no_grad()
def transformers_seconds(model, rows, context, steps):
    """Return the seconds of the prefill, and the mean seconds of a decode step after it."""
    tokens = torch.randint(100, (rows, context), device=model.device)
    cache = None
    times = []
    for _ in range(1 + steps):
        started = time.perf_counter()
        output = model(tokens, past_key_values=cache, logits_to_keep=1)
        tokens = output.logits.argmax(-1)
        cache = output.past_key_values
        tokens.tolist()
        times.append(time.perf_counter() - started)
    return times[0], statistics.mean(times[1:] or [0])


def measure_round(ours, model, gguf, args):
    seconds = {}
    for rows in (32,) if args.only_32_rows else (1, 8, 32):
        seconds[f"ours, {rows} rows"] = ours.step([CONTEXT_LEN] * rows)
        if hasattr(ours.model.runner, "repeat_linear_layers"):
            seconds[f"floor, {rows} rows"] = ours.floor()
        seconds[f"transformers, {rows} rows"] = transformers_seconds(
            model, rows, CONTEXT_LEN, STEPS
        )[1]
        if gguf:
            seconds[f"llama.cpp, {rows} rows"] = llama_cpp.step_seconds(
                gguf, rows, CONTEXT_LEN, args.threads, STEPS
            )
    if args.only_32_rows:
        return seconds
    seconds["ours, prompt"] = ours.read([PROMPT_LEN])
    seconds["transformers, prompt"] = transformers_seconds(model, 1, PROMPT_LEN, 0)[0]
    seconds["ours, 1 long row"] = ours.step([args.long_context])
    seconds["ours, 1 long and 7 short rows"] = ours.step([args.long_context] + [CONTEXT_LEN] * 7)
    if args.long_rows > 1:
        contexts = [args.long_context] * args.long_rows
        seconds[f"ours, {args.long_rows} long rows"] = ours.step(contexts)
    return seconds


def main():
    parser = arguments(__doc__)
    parser.add_argument("--model", default=DRAFT_MODEL)
    parser.add_argument("--random", choices=SHAPES, help="use random weights in this model's shape")
    parser.add_argument(
        "--long-context", type=int, default=1024, help="how many tokens a long row has"
    )
    parser.add_argument(
        "--long-rows", type=int, default=1, help="also time a pass of this many long rows"
    )
    parser.add_argument("--only-32-rows", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-llama-cpp", action="store_true")
    args = parser.parse_args()
    if args.device == "cpu":
        os.sched_setaffinity(0, CPUS[-args.threads :])
    torch.set_num_threads(args.threads)
    # `past_key_values` is the name that every transformers 5 takes.
    warnings.filterwarnings("ignore", message=".*past_key_values")
    longest = CONTEXT_LEN if args.only_32_rows else max(args.long_context, PROMPT_LEN)
    options = ServiceOptions(
        device=args.device,
        threads=args.threads,
        lookahead=False,
        max_model_len=longest + 4 * STEPS,
        kv_cache_memory_bytes=4 << 30,
    )
    dtype = settings_for(options).dtype
    if args.random:
        model = random_model(args.random, args.device, dtype)
        sample = list(range(1000, 1050))
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        sample = AutoTokenizer.from_pretrained(args.model).encode(SAMPLE_TEXT)
    ours = OurService(model, sample, options)
    model.to(args.device)

    with tempfile.TemporaryDirectory() as folder:
        gguf = None
        if not llama_cpp.is_installed():
            print(f"Skipping llama.cpp: {llama_cpp.PROGRAM} is not on PATH (conda-forge has it).")
        elif args.device == "cpu" and model.config.model_type == "llama" and not args.no_llama_cpp:
            gguf = Path(folder, "model.gguf")
            llama_cpp.write_gguf(model, gguf)
        rounds = [measure_round(ours, model, gguf, args) for _ in range(args.rounds)]

    ms = {name: 1000 * statistics.median(each[name] for each in rounds) for name in rounds[0]}
    ratios = {
        name: ms[name] / ms["ours," + name.partition(",")[2]]
        for name in ms
        if not name.startswith("ours")
    }
    print(f"Path: {ours.model.profile.path}. Medians of {args.rounds} rounds, and ratios to ours:")
    for name in ms:
        print(f"  {name:32} {ms[name]:8.2f} ms", f"{ratios[name]:6.2f}x" if name in ratios else "")
    if not args.only_32_rows:
        ratios["long context"] = ms["ours, 1 long row"] / ms["ours, 1 rows"]
        label = f"a step at {args.long_context:,} tokens of context, over one at {CONTEXT_LEN}"
        show(label, ratios["long context"])
    save(
        args,
        f"draft_pass-{args.random}" if args.random else "draft_pass",
        {"path": ours.model.profile.path, "threads": args.threads, "ms": ms, "ratios": ratios},
    )


if __name__ == "__main__":
    main()
