"""Streams, Anthropic's Messages, vLLM's own log, and the kinds of file that logs are kept in."""

import json
import subprocess
import sys

import pytest

from harness.launch import DRAFT_MODEL, ROOT
from starsd_vllm import StarSDError
from starsd_vllm.evaluate.logs.reader import read_logs
from starsd_vllm.evaluate.logs.rendering import Renderer
from tests.evaluate.test_logs import ASKED, CALL, IDS, LINE, answers, assistant, chosen, texts, user
from tests.support import toy


def sse(*events, named=False):
    """A stream of server-sent events. If `named`, each has its type on a line before it."""
    if named:
        blocks = [f"event: {e['type']}\r\ndata: {json.dumps(e)}\r\n\r\n" for e in events]
    else:
        blocks = [f"data: {json.dumps(e)}\n\n" for e in events]
    return ": ping\n\n" + "".join(blocks) + "data: [DONE]\n\n"


def chunk(index=0, **delta):
    return {"choices": [{"index": index, "delta": delta}]}


def block(kind, index, **fields):
    key = "content_block" if kind == "start" else "delta"
    return {"type": f"content_block_{kind}", "index": index, key: fields}


CHUNKS = [
    chunk(role="assistant", reasoning="Hm"),
    chunk(reasoning="m.", content=None),
    chunk(content="One "),
    chunk(content="moment."),
    chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "find", "arguments": '{"id'}}]),
    chunk(tool_calls=[{"index": 0, "function": {"arguments": '": 7}'}}]),
    {"choices": [], "usage": {}},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Hmm.", "signature": "s"},
    {"type": "text", "text": "One moment."},
    {"type": "tool_use", "id": "c", "name": "find", "input": {"id": 7}},
]
ITEMS = [
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hmm."}]},
    {"type": "message", "content": [{"type": "output_text", "text": "One moment."}]},
    {"type": "function_call", "call_id": "c", **CALL},
]
PARTS = [
    {"type": "reasoning", "content": "Hmm."},
    {"type": "text", "content": "One moment."},
    {"type": "tool_call", "id": "c", **CALL},
]
RESPONSES = {
    "whole": chosen(assistant("One moment.", reasoning="Hmm.", tool_calls=[{"function": CALL}])),
    "chunks": sse(*CHUNKS),
    "a list of chunks": CHUNKS,
    "Messages": json.dumps({"type": "message", "role": "assistant", "content": BLOCKS}),
    "OpenTelemetry": json.dumps([{"role": "assistant", "parts": PARTS}]),
    "a stream of Messages": sse(
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        block("start", 0, type="thinking", thinking=""),
        block("delta", 0, type="thinking_delta", thinking="Hmm."),
        block("start", 1, type="text", text="One"),
        block("delta", 1, type="text_delta", text=" moment."),
        block("start", 2, type="tool_use", id="c", name="find", input={}),
        block("delta", 2, type="input_json_delta", partial_json='{"id"'),
        block("delta", 2, type="input_json_delta", partial_json=": 7}"),
        named=True,
    ),
    "a stream of Responses": sse(
        {"type": "response.created", "response": {"output": []}},
        {"type": "response.completed", "response": {"output": ITEMS, "error": None}},
        named=True,
    ),
}


@pytest.mark.parametrize("form", RESPONSES)
def test_reasoning_text_and_calls_come_as_the_target_wrote_them(read, renderer, form):
    logs = read([{"request": {"messages": [user()]}, "response": RESPONSES[form]}])
    assert answers(logs, renderer) == ['<think>\nHmm.\n</think>One moment.find{"id": 7}']


def test_the_choices_of_a_stream_are_kept_apart(read, renderer):
    events = [chunk(index, content=text) for text, index in zip("aXbY", [0, 1, 0, 1], strict=True)]
    assert answers(read([{"messages": [user()], "response": sse(*events)}]), renderer) == [
        "ab",
        "XY",
    ]


def test_a_history_of_anthropics_messages_gives_the_same_prompt_as_openais(read, renderer):
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "7"}]}
    theirs = [user(), assistant(BLOCKS[1:]), user([result, {"type": "text", "text": "And?"}])]
    ours = [{"role": "system", "content": "Be brief."}, user()]
    ours += [assistant("One moment.", tool_calls=[{"function": CALL}])]
    ours += [{"role": "tool", "content": "7"}, user("And?")]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {}}]
    found = texts(read([{"system": system, "messages": theirs, "response": "A"}]), renderer)
    assert found == texts(read([{"messages": ours, "response": "A"}]), renderer)


@pytest.mark.parametrize(
    "answer",
    [
        assistant("Hello.", reasoning_content="Hmm."),
        assistant("Hmm.\n</think>Hello."),
        assistant("<think>\nHmm.\n</think>Hello."),
    ],
    ids=["apart", "inline", "with its opening"],
)
def test_a_template_that_hides_past_reasoning_loses_none(read, renderer, tmp_path, answer):
    template = renderer.tokenizer.chat_template.replace("assistant\n", "assistant\n<think>\n")
    path = tmp_path / "r1"
    path.write_text(template.replace(".content", ".content.split('</think>')[-1]"))
    logs = read([{"messages": [user(), answer]}], renderer=Renderer(DRAFT_MODEL, str(path)))
    assert texts(logs, renderer) == [(f"{ASKED}<think>\n", "Hmm.\n</think>Hello.<|im_end|>")]


@pytest.mark.parametrize("nest", [None, "model_parameters", "extra_body"])
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"vllm_xargs": {"starsd": "off"}}, {"remote": False}),
        ({"seed": 1}, {}),
        ({"cache_salt": "s", "store": False}, {"cache_salt": "s", "store": False}),
        ({"vllm_xargs": {"starsd_scope": "\ud800"}}, {"scope": "\ud800"}),
        ({"vllm_xargs": {"starsd_scope": ""}}, {"store": False}),
    ],
    ids=lambda value: ascii(value),
)
def test_a_requests_options_are_found_where_proxies_put_them(read, nest, fields, options):
    [[turn]] = (each.turns() for each in read([IDS | ({nest: fields} if nest else fields)]).main)
    assert turn.options == options


VLLMS_LOG = """
from vllm import SamplingParams
from vllm.config.logging import LoggingConfig
from vllm.entrypoints.serve.utils.request_logger import RequestLogger
from vllm.logger import configure_logging
from vllm.lora.request import LoRARequest
opted_out = SamplingParams(temperature=0.2, extra_args={"starsd": "off"})
for level in ("DEBUG", "INFO"):
    configure_logging(LoggingConfig(log_level=level))
    log, trap = RequestLogger(max_log_len=None), "it's \\"x\\", output_token_ids: [9]\\n"
    log.log_inputs("chatcmpl-a", trap, [1, 2], None, opted_out, None)
    log.log_inputs("cmpl-b-0", "Hi", [3, 4], None, SamplingParams(), None)
    log.log_inputs("chatcmpl-c", "Hi", [5], None, SamplingParams(), LoRARequest("sql", 1, "/a"))
    log.log_inputs("chatcmpl-lost", "Hi", [6], None, SamplingParams(), None)
    print('INFO:     127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" 200 OK', flush=True)
    log.log_outputs("cmpl-b", "it", [7], None, True, True)
    log.log_outputs("chatcmpl-a", trap, [7, 8], "stop")
    log.log_outputs("cmpl-b", trap, None, "streaming_complete", True, False)
    log.log_outputs("chatcmpl-c", "[tool_calls: f({})]", [9], "tool_calls")
    print("----", flush=True)
"""


@pytest.mark.slow
def test_vllms_own_log_is_read_as_its_logger_writes_it(read, renderer):
    printed = subprocess.check_output([sys.executable, "-c", VLLMS_LOG], stderr=subprocess.STDOUT)
    debug, info = (read(each) for each in printed.split(b"----\n")[:2])
    trap = renderer.tokenizer.encode('it\'s "x", output_token_ids: [9]\n')
    found = {name: [tuple(t) for each in log for t in each] for name, log in debug.models.items()}
    assert found == {"": [([1, 2], [7, 8]), ([3, 4], trap)], "sql": [([5], [9])]}
    assert debug.main.local_tokens == {"opt out": 2}
    assert debug.skipped.total() == 1
    assert debug.main.num_hot_tokens == len(trap)
    assert [trace.output for each in info.main for trace in each] == [trap, trap]
    assert info.main.num_unprompted_tokens == 2 * len(trap)
    assert info.skipped.total() == 2


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("length", [5, 24, 30, 60])
def test_a_record_that_is_cut_costs_an_array_no_other(read, indent, length):
    parts = [json.dumps(IDS | {"n": n}, indent=indent) for n in range(30)]
    parts[10] = parts[10][:length]
    logs = read(f"[{', '.join(parts)}]".encode())
    assert (logs.main.num_turns, logs.skipped) == (29, {"it is not JSON": 1})


def test_a_line_of_plain_log_costs_no_record(read):
    logs = read("\n".join(['[INFO] saving "a {', LINE, LINE]).encode())
    assert (logs.main.num_turns, logs.skipped) == (2, {"it is not JSON": 1})


def test_a_folder_of_parquet_and_zstd_reads_as_its_lines_would(read, renderer, tmp_path):
    import pyarrow.parquet

    zstd = pytest.importorskip(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    calling = assistant("", tool_calls=[{"function": CALL}])
    chats = [{"messages": [user(name), said]} for name in "ab" for said in (assistant(), calling)]
    folder = tmp_path / "logs" / "day"
    folder.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats[:2]), folder / "1")
    (folder / "2").write_bytes(
        b"".join(zstd.compress(f"{json.dumps(c)}\n".encode()) for c in chats[2:])
    )
    (folder / ".DS_Store").write_text("x")
    with read_logs([str(folder.parent)], renderer) as logs:
        assert texts(logs, renderer) == texts(read(chats), renderer)
        assert logs.skipped == {}
    for name in "12":
        with pytest.raises(StarSDError, match="cannot read"):
            read((folder / name).read_bytes()[:4] + b"\xff" * 99)


def test_standard_input_is_a_log(tmp_path):
    command = [sys.executable, "-m", "starsd_vllm.cli", "eval", "-", "--json", "-", "--target"]
    lines = f"{LINE}\n{LINE}".encode()
    ran = subprocess.run(
        [*command, toy.save_tokenizer(tmp_path)], input=lines, cwd=ROOT, capture_output=True
    )
    assert json.loads(ran.stdout)["num_turns"] == 2
