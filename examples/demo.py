"""`make demo`: one draft service, two vLLM engines, and chats with both. They share a scope.

A plain engine answers the same chats first, to show that the output does not change.
"""

import contextlib
import signal
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.launch import DRAFT_MODEL, TARGET_MODEL, Engine, Service, has_gpu

CHATS = {
    "engine-1": [
        "Write a Python function that checks whether a number is prime.",
        "Why is the sky blue?",
    ],
    "engine-2": [
        "Give three tips for a good night's sleep.",
        "What does a hash table do?",
    ],
}
# A GPU engine uses the mailbox by default. On a CPU it must be asked to.
MAILBOX_ENGINE = "engine-2"
ASKED_TWICE = "Invent a strange holiday, and describe how people celebrate it."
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


def chat(engine, question):
    reply = engine.client().chat.completions.create(
        model=TARGET_MODEL,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=96,
    )
    return reply.choices[0].message.content


def plain_answers(questions, flags, logs, gpu, pool):
    """This engine ends before the others start, since three would take too much memory."""
    print("\nStarting an engine without speculation, for the answers to compare with.")
    with Engine(TARGET_MODEL, None, *flags, log=logs / "plain.log", gpu=gpu) as engine:
        wait_for({"plain engine": engine})
        return list(pool.map(lambda question: chat(engine, question), questions))


def run(stack, logs):
    gpu = has_gpu()
    print(f"The target is {TARGET_MODEL}, on the {'GPU' if gpu else 'CPU'}.")
    print(f"The first run downloads the models. Logs: {logs}")
    flags = ["--max-model-len", "1024", "--max-num-seqs", "4"]
    if gpu:  # they share it
        flags += ["--gpu-memory-utilization", "0.3", "--kv-cache-memory-bytes", str(1 << 29)]
    else:  # a third of the smallest cache that can be asked for in bytes
        flags += ["--num-gpu-blocks-override", "33"]
    asked = [(name, question) for name, questions in CHATS.items() for question in questions]
    pool = ThreadPoolExecutor(len(asked) + 1)
    stack.callback(pool.shutdown, wait=False)
    expected = plain_answers([*(q for _, q in asked), ASKED_TWICE], flags, logs, gpu, pool)

    print(f"\nStarting a service ({DRAFT_MODEL}) and two engines.")
    own_flags = ["--threads", "1", "--kv-cache-memory-bytes", "512M"]
    service = stack.enter_context(Service(DRAFT_MODEL, *own_flags, log=logs / "service.log"))
    speculative = {"method": "starsd", "model": service.endpoint, "num_speculative_tokens": 4}
    engines = {}
    for name in CHATS:
        log, env = logs / f"{name}.log", {"STARSD_NAME": name, "STARSD_SCOPE": "demo"}
        if name == MAILBOX_ENGINE:
            env["STARSD_OVERLAP"] = "true"
        engine = Engine(TARGET_MODEL, speculative, *flags, log=log, gpu=gpu, env=env)
        engines[name] = stack.enter_context(engine)
    wait_for({"service": service, **engines})

    print("\nSending two chats to each engine at once.")
    answers = list(pool.map(lambda pair: chat(engines[pair[0]], pair[1]), asked))
    for (name, question), answer in zip(asked, answers, strict=True):
        print(f"\n[{name}] {question}\n{textwrap.indent(answer, '    ')}")

    print()
    status = service.status()
    for name, engine in engines.items():
        rate, step = engine.tokens_per_step(), status["engine_steps"][name]
        print(f"{name}: {rate:.2f} tokens per step in the {step} step (plain decoding makes 1)")
    totals = status["totals"]
    print(f"service: {totals['shared_passes']} of {totals['passes']} passes served both engines")

    print(f"\nAsking each engine in turn: {ASKED_TWICE}")
    sources = ("the draft model", "the fleet's memory of the other engine's answer")
    for (name, engine), source in zip(engines.items(), sources, strict=True):
        before = engine.speculation()
        answers.append(chat(engine, ASKED_TWICE))
        print(f"{name}: {engine.tokens_per_step(since=before):.2f} tokens per step, from {source}")

    pairs = zip(answers, [*expected, expected[-1]], strict=True)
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
