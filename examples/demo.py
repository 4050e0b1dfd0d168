"""`make demo`: one draft service, and two vLLM engines of different families that use it at once.

One target has the draft model's tokenizer, and the other gets translated drafts. Plain engines
answer the same prompts first, to show that the output does not change.
"""

import contextlib
import signal
import sys
import tempfile
import textwrap
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.launch import DRAFT_MODEL, TARGET_MODEL, Engine, Service, has_gpu

TARGETS = {"smollm": TARGET_MODEL, "gpt2": "openai-community/gpt2"}
PROMPTS = {
    "smollm": [
        "Write a Python function that checks whether a number is prime.",
        "Why is the sky blue?",
    ],
    "gpt2": [
        "The best way to get a good night's sleep is",
        "A hash table is a data structure that",
    ],
}
# GPT-2 has no chat template, so it only continues a text.
CHATTING_ENGINE = "smollm"
# A GPU engine uses the mailbox by default. On a CPU it must be asked to.
MAILBOX_ENGINE = "gpt2"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def wait_for(servers):
    started = reported = time.monotonic()
    waiting = dict(servers)
    while waiting:
        time.sleep(0.5)
        now = time.monotonic()
        for name in [name for name, server in waiting.items() if server.is_healthy()]:
            print(f"  {now - started:4.0f} s  {name} is up at {waiting.pop(name).url}")
        if waiting and now - reported > 10:
            print(f"  {now - started:4.0f} s  waiting for {', '.join(waiting)}")
            reported = now


def answer(engines, name, prompt):
    client = engines[name].client()
    options = {"model": TARGETS[name], "temperature": 0, "max_tokens": 96}
    if name != CHATTING_ENGINE:
        return client.completions.create(prompt=prompt, **options).choices[0].text
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(messages=messages, **options).choices[0].message.content


def answer_all(engines, asked, pool):
    return list(pool.map(lambda pair: answer(engines, *pair), asked))


def plain_answers(asked, flags, logs, gpu, pool):
    """These engines end before the others start, since four would take too much memory."""
    print("\nStarting both targets without speculation, for the answers to compare with.")
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, target in TARGETS.items():
            engine = Engine(target, None, *flags, log=logs / f"plain-{name}.log", gpu=gpu)
            engines[name] = stack.enter_context(engine)
        wait_for({f"plain {name}": engine for name, engine in engines.items()})
        return answer_all(engines, asked, pool)


def run(stack, logs):
    gpu = has_gpu()
    print(f"The targets are {' and '.join(TARGETS.values())}, on the {'GPU' if gpu else 'CPU'}.")
    print(f"The first run downloads the models. Logs: {logs}")
    flags = ["--max-model-len", "1024", "--max-num-seqs", "4"]
    if gpu:  # they share it
        flags += ["--gpu-memory-utilization", "0.3", "--kv-cache-memory-bytes", str(1 << 29)]
    else:  # a third of the smallest cache that can be asked for in bytes
        flags += ["--num-gpu-blocks-override", "33"]
    asked = [(name, prompt) for name, prompts in PROMPTS.items() for prompt in prompts]
    pool = ThreadPoolExecutor(len(asked))
    stack.callback(pool.shutdown, wait=False)
    expected = plain_answers(asked, flags, logs, gpu, pool)

    print(f"\nStarting a service ({DRAFT_MODEL}) and an engine for each target.")
    own_flags = ["--threads", "1", "--kv-cache-memory-bytes", "512M"]
    service = stack.enter_context(Service(DRAFT_MODEL, *own_flags, log=logs / "service.log"))
    speculative = {"method": "starsd", "model": service.endpoint, "num_speculative_tokens": 4}
    engines = {}
    for name, target in TARGETS.items():
        env = {"STARSD_NAME": name, "STARSD_SCOPE": "demo"}
        if name == MAILBOX_ENGINE:
            env["STARSD_OVERLAP"] = "true"
        engine = Engine(target, speculative, *flags, log=logs / f"{name}.log", gpu=gpu, env=env)
        engines[name] = stack.enter_context(engine)
    wait_for({"service": service, **engines})

    print("\nSending two prompts to each engine at once.")
    answers = answer_all(engines, asked, pool)
    for (name, prompt), text in zip(asked, answers, strict=True):
        print(f"\n[{name}] {prompt}\n{textwrap.indent(text, '    ')}")

    print("\nPlain decoding makes 1 token per step.")
    status = service.status()
    for name, engine in engines.items():
        how = "translated" if name in status["translated_engines"] else "with no translation"
        num_accepted = status["engines"][name]["accepted_model"]
        print(
            f"{name}: {engine.tokens_per_step():.2f} in the {status['engine_steps'][name]} step. "
            f"It accepted {num_accepted} tokens that the service drafted, {how}."
        )
    totals = status["totals"]
    print(f"service: {totals['shared_passes']} of {totals['passes']} passes served both engines")

    name, prompt = asked[1]
    print(f"\nAsking {name} again: {prompt}")
    before = engines[name].speculation()
    answers.append(answer(engines, name, prompt))
    print(f"{name}: {engines[name].tokens_per_step(since=before):.2f}, from its scope's answers.")

    pairs = zip(answers, [*expected, expected[1]], strict=True)
    num_same = sum(ours == plain for ours, plain in pairs)
    print(f"\n{num_same} of {len(answers)} answers are the same as plain decoding's.")
    if num_same < len(answers):
        if not gpu:
            raise RuntimeError("In float32 they should all be.")
        print("In 16 bits, any speculation may break a near tie the other way.")


def ignore_stop_signals():
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def main():
    sys.stdout.reconfigure(line_buffering=True)
    warnings.filterwarnings("ignore", "^deprecated$")  # OpenAI's client says so of /v1/completions.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        with contextlib.ExitStack() as stack:
            try:
                run(stack, Path(tempfile.mkdtemp(prefix="starsd-demo-")))
            finally:
                ignore_stop_signals()  # a second Ctrl-C must not cut the clean-up short
                print("\nStopping the engines and the service.")
    except KeyboardInterrupt:
        sys.exit(130)
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
