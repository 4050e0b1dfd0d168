"""Text that a logger has cut is skipped and counted, and whole text beside it is read."""

import json
import subprocess
import sys

import pytest

from starsd_vllm import StarSDError
from tests.evaluate.test_logs import IDS, answers, assistant, chosen, user

# Every other answer is long. The prompts are long only in the logs whose name says so.
VLLMS_LOGS = """
from vllm import SamplingParams
from vllm.config.logging import LoggingConfig
from vllm.entrypoints.serve.utils.request_logger import RequestLogger
from vllm.logger import configure_logging, init_logger
for level, limit, prompt_len in (("DEBUG", 40, 5), ("INFO", 40, 5), ("DEBUG", 40, 50),
                                 ("DEBUG", None, 50), ("INFO", None, 50)):
    configure_logging(LoggingConfig(log_level=level))
    flags = {"model": "m", **({"max_log_len": limit} if limit else {})}
    init_logger("vllm.startup").info("non-default args: %s", flags)
    log = RequestLogger(max_log_len=limit)
    for n in range(8):
        prompt = [7] * prompt_len + [n]
        log.log_inputs(f"chatcmpl-{n}", "word " * len(prompt), prompt, None, SamplingParams(), None)
        answer = [n + 1] * (50 + n if n % 2 else 3)
        log.log_outputs(f"chatcmpl-{n}", f"No. {n} " * len(answer), answer, "stop")
    print("----", flush=True)
"""
NAMES = "cut", "cut at INFO", "cut, long prompts", "whole, long prompts", "whole at INFO"
CUT_BY_VLLM = "vLLM has cut its text at a length of 40. Log without --max-log-len"


@pytest.fixture(scope="module")
def printed():
    output = subprocess.check_output([sys.executable, "-c", VLLMS_LOGS], stderr=subprocess.STDOUT)
    return dict(zip(NAMES, output.split(b"----\n"), strict=False))


@pytest.mark.slow
@pytest.mark.parametrize("is_rotated", [False, True], ids=["from the start", "rotated"])
@pytest.mark.parametrize("name", NAMES)
def test_what_max_log_len_has_cut_is_skipped(read, printed, name, is_rotated):
    log = printed[name]
    if is_rotated:
        log = log.partition(b"non-default args")[2].partition(b"\n")[2]
    if name == "cut, long prompts":
        with pytest.raises(StarSDError, match=f"Skipped 8 records.*{CUT_BY_VLLM}"):
            read(log)
        return
    logs = read(log)
    num_cut = 4 if name.startswith("cut") else 0
    assert logs.main.num_turns == 8 - num_cut
    assert logs.missed[CUT_BY_VLLM] == num_cut


def test_whole_answers_of_one_length_are_read_if_the_server_has_said_that_it_cuts_none(read):
    lines = [
        f"Generated response c-{n}: output: '{n}{'a' * 30}', finish_reason: stop" for n in range(9)
    ]
    assert read("\n".join(["non-default args: {'port': 1}", *lines]).encode()).main.num_turns == 9


MARKERS = [
    "... (litellm_truncated 52 chars)",
    "... (litellm_truncated skipped 952 chars) ...",
    "... (litellm_truncated skipped 952 chars. A note on the database) ...",
    "...truncated by litellm, this logger does not support large content",
    "<truncated due to size exceeding limit>",
]


@pytest.mark.parametrize("marker", MARKERS)
def test_a_marker_anywhere_in_what_the_target_read_or_wrote_skips_the_record(read, marker):
    cut = f"It begins{marker}and ends."
    call = {"function": {"name": "write", "arguments": json.dumps({"text": cut})}}
    broken_call = {"function": {"name": "write", "arguments": '{"text": ' + cut}}
    tool = {"type": "function", "function": {"name": "write", "description": cut}}
    records = [
        {"messages": [user(cut)], "response": chosen(assistant())},
        {"messages": [user()], "response": chosen(assistant(cut))},
        {"messages": [user()], "response": chosen(assistant(reasoning_content=cut))},
        {"messages": [user()], "response": chosen(assistant(tool_calls=[call]))},
        {"messages": [user()], "response": chosen(assistant(tool_calls=[broken_call]))},
        {"messages": [user()], "tools": [tool], "response": chosen(assistant())},
        {"messages": [user()], "response": "{'choices': [{'message': " + cut},
        {"messages": '[{"role": "user", "content": "' + cut, "response": chosen(assistant())},
        {"prompt": cut, "completion": "Hello."},
    ]
    logs = read([*records, IDS])
    [(reason, count)] = logs.missed.items()
    assert "has cut its text" in reason
    assert count == len(records)


def test_a_marker_outside_the_text_or_a_mention_of_one_costs_nothing(read, renderer):
    answer = "Search for litellm_truncated."
    record = {"messages": [user()], "response": answer, "metadata": {"note": MARKERS[1]}}
    assert answers(read([record]), renderer) == [answer]
