"""`make demo`: one draft service, and two vLLM engines of different families that use it at once.

One target has the draft model's tokenizer, and the other gets translated drafts. Engines without
speculation answer the same prompts first, to show that the output does not change. At the end one
prompt is asked again, and its answer is drafted from the first one, which the scope has stored.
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

# Each engine's name, and its target.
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
REQUESTS = [(name, prompt) for name, prompts in PROMPTS.items() for prompt in prompts]
# The request that is asked a second time.
REPEATED = 1
# Only this engine gets chat requests. GPT-2 has no chat template, so it only continues a text.
CHATTING_ENGINE = "smollm"
# This engine is told to use the mailbox step, which is the default only on a GPU.
MAILBOX_ENGINE = "gpt2"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def wait_for(servers):
    """Wait until all of these named servers are healthy, and report the progress."""
    started = time.monotonic()
    last_reported = started
    waiting = dict(servers)
    while waiting:
        time.sleep(0.5)
        now = time.monotonic()
        healthy = [name for name, server in waiting.items() if server.is_healthy()]
        for name in healthy:
            server = waiting.pop(name)
            print(f"  {now - started:4.0f} s  {name} is up at {server.url}")
        if waiting and now - last_reported > 10:
            print(f"  {now - started:4.0f} s  waiting for {', '.join(waiting)}")
            last_reported = now


def answer(engines, name, prompt):
    """Return the named engine's greedy answer to a prompt."""
    client = engines[name].client()
    options = {"model": TARGETS[name], "temperature": 0, "max_tokens": 96}
    if name != CHATTING_ENGINE:
        return client.completions.create(prompt=prompt, **options).choices[0].text
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(messages=messages, **options).choices[0].message.content


def answer_all(engines, pool):
    """Send all of REQUESTS at once, and return their answers in that order."""
    futures = [pool.submit(answer, engines, name, prompt) for name, prompt in REQUESTS]
    return [future.result() for future in futures]


def engine_flags(gpu):
    """Return the flags of `vllm serve` with which two engines fit on one small machine."""
    flags = ["--max-model-len", "1024", "--max-num-seqs", "4"]
    if gpu:  # The engines and the service share the GPU.
        flags += ["--gpu-memory-utilization", "0.3", "--kv-cache-memory-bytes", str(1 << 29)]
    else:  # This is a third of the smallest KV cache that can be asked for in bytes.
        flags += ["--num-gpu-blocks-override", "33"]
    return flags


def plain_answers(logs, gpu, pool):
    """Answer REQUESTS without speculation.

    These engines stop before the others start, since four would take too much memory.
    """
    print("\nStarting both targets without speculation, for the answers to compare with.")
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, target in TARGETS.items():
            log = logs / f"plain-{name}.log"
            engine = Engine(target, None, *engine_flags(gpu), log=log, gpu=gpu)
            engines[name] = stack.enter_context(engine)
        wait_for({f"plain {name}": engine for name, engine in engines.items()})
        return answer_all(engines, pool)


def start_fleet(stack, logs, gpu):
    """Start the service and the engines that draft from it. Closing `stack` stops them."""
    print(f"\nStarting a service ({DRAFT_MODEL}) and an engine for each target.")
    service_flags = ["--threads", "1", "--kv-cache-memory-bytes", "512M"]
    service = stack.enter_context(Service(DRAFT_MODEL, *service_flags, log=logs / "service.log"))
    # This is each engine's --speculative-config.
    config = {"method": "starsd", "model": service.endpoint, "num_speculative_tokens": 4}
    engines = {}
    for name, target in TARGETS.items():
        env = {"STARSD_NAME": name, "STARSD_SCOPE": "demo"}
        if name == MAILBOX_ENGINE:
            env["STARSD_OVERLAP"] = "true"
        log = logs / f"{name}.log"
        engine = Engine(target, config, *engine_flags(gpu), log=log, gpu=gpu, env=env)
        engines[name] = stack.enter_context(engine)
    wait_for({"service": service, **engines})
    return service, engines


def report_speculation(service, engines):
    """Print each engine's tokens per step, and what the service contributed."""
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


def ask_again(engines, name, prompt):
    """Repeat a request, print its tokens per step, and return its answer."""
    print(f"\nAsking {name} again: {prompt}")
    before = engines[name].speculation()
    text = answer(engines, name, prompt)
    print(f"{name}: {engines[name].tokens_per_step(since=before):.2f}, from its scope's answers.")
    return text


def compare(answers, expected, gpu):
    num_same = sum(ours == plain for ours, plain in zip(answers, expected, strict=True))
    print(f"\n{num_same} of {len(answers)} answers are the same as plain decoding's.")
    if num_same < len(answers):
        if not gpu:
            raise RuntimeError("In float32 they should all be.")
        print("In 16 bits, any speculation may break a near tie the other way.")


def run(stack, logs):
    gpu = has_gpu()
    print(f"The targets are {' and '.join(TARGETS.values())}, on the {'GPU' if gpu else 'CPU'}.")
    print(f"The first run downloads the models. Logs: {logs}")
    pool = ThreadPoolExecutor(len(REQUESTS))
    stack.callback(pool.shutdown, wait=False)
    expected = plain_answers(logs, gpu, pool)
    service, engines = start_fleet(stack, logs, gpu)

    print("\nSending two prompts to each engine at once.")
    answers = answer_all(engines, pool)
    for (name, prompt), text in zip(REQUESTS, answers, strict=True):
        print(f"\n[{name}] {prompt}\n{textwrap.indent(text, '    ')}")
    report_speculation(service, engines)

    name, prompt = REQUESTS[REPEATED]
    answers.append(ask_again(engines, name, prompt))
    expected.append(expected[REPEATED])
    compare(answers, expected, gpu)


def ignore_stop_signals():
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def main():
    sys.stdout.reconfigure(line_buffering=True)
    # OpenAI's client warns that /v1/completions is deprecated.
    warnings.filterwarnings("ignore", "^deprecated$")
    # Every stop signal raises KeyboardInterrupt, so that the child processes are stopped too.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        with contextlib.ExitStack() as stack:
            try:
                run(stack, Path(tempfile.mkdtemp(prefix="starsd-demo-")))
            finally:
                ignore_stop_signals()  # A second Ctrl-C must not cut the clean-up short.
                print("\nStopping the engines and the service.")
    except KeyboardInterrupt:
        sys.exit(130)  # as a shell reports Ctrl-C
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
