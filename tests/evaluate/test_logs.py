"""Logs as they are really saved, against the text that the target was given and wrote."""

import gzip
import itertools
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.launch import DRAFT_MODEL
from starsd_vllm import StarSDError
from starsd_vllm.evaluate.conversation import Trace, conversation_of
from starsd_vllm.evaluate.logs import records
from starsd_vllm.evaluate.logs.rendering import Renderer

IDS = {"prompt_token_ids": [1, 2], "output_token_ids": [3], "note": 'a "}{" \\'}
LINE = json.dumps(IDS)
ASKED = "<|im_start|>user\nHi\u2028there<|im_end|>\n<|im_start|>assistant\n"


def user(text="Hi\u2028there"):
    return {"role": "user", "content": text}


def assistant(text="Hello.", **more):
    return {"role": "assistant", "content": text, **more}


def chosen(message):
    return {"object": "chat.completion", "choices": [{"message": message}]}


def texts(logs, renderer):
    """Each turn's prompt and answer, which must have the tokens of the whole texts."""
    tokenizer = renderer.tokenizer
    found = []
    for trace in itertools.chain(*logs.main):
        found.append(tuple(map(tokenizer.decode, trace)))
        assert [tokenizer.encode(text) for text in found[-1]] == list(trace)
    return found


def answers(logs, renderer):
    return [answer.removesuffix("<|im_end|>") for _, answer in texts(logs, renderer)]


@pytest.mark.parametrize("packed", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"\r\n{LINE}\r\n\r\n  \r\n\ufeff{LINE}",
        json.dumps([IDS, IDS]),
        json.dumps([IDS, IDS], indent=2),
        2 * (json.dumps(IDS, indent=2) + "\r\n"),
    ],
    ids=["lines", "an array", "an indented array", "indented records"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, text, encoding, packed):
    logs = read(packed(text.encode(encoding)))
    assert list(itertools.chain(*logs.main)) == [Trace([1, 2], [3])] * 2
    assert logs.skipped == {}


values = st.recursive(
    st.text('{}[]"\\a', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text('}"\\', max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.lists(st.fixed_dictionaries({"a": values}), max_size=4), st.integers(1, 9))
def test_an_array_is_split_as_json_would_wherever_its_chunks_end(tmp_path_factory, array, size):
    path = tmp_path_factory.getbasetemp() / "array"
    path.write_text(json.dumps(array))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            records, "MAX_RECORD_CHARS", size + max(map(len, map(json.dumps, [0, *array])))
        )
        assert [each.value for each in records.read_records(path, int)] == array


@pytest.mark.parametrize("form", ["{}\n{}\n{}", "[{}, {}, {}]"], ids=["lines", "an array"])
def test_a_record_past_the_limit_is_counted_and_never_held(read, form, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 1 << 20)
    data = gzip.compress(
        form.format(LINE, json.dumps(IDS | {"x": "y" * (40 << 20)}), LINE).encode(), 1
    )
    tracemalloc.start()
    logs = read(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (logs.main.num_turns, logs.skipped) == (2, {"it is longer than 1 Mi characters": 1})
    assert peak < 8 << 20


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINE[:-1].encode(), "it is not JSON"),
        (b"7", "it is not JSON"),
        (b'{"a": "caf\xe9"}', "it is not UTF-8"),
        (b'{"a":' * 100_000, "it is not JSON"),
        (LINE.replace("3", "-3").encode(), "output_token_ids must be"),
        ({"level": "info"}, 'it has no "messages"'),
        ({"messages": []}, "a field is missing"),
        ({"messages": [user()]}, "it has no answer"),
        ({"messages": [user(), assistant(None)]}, "its answer or its prompt is empty"),
        ({"messages": [user(), assistant(7)]}, 'a "content" is neither'),
        (
            {"messages": [user(), assistant("A")], "continue_final_message": True},
            "it has no answer",
        ),
        (
            {"messages": [user()], "response": {"error": {"message": "x"}}},
            "its response is an error",
        ),
        ({"messages": [user()], "response": '{"object": "error"}'}, "its response is an error"),
        ({"messages": [user()], "response": None, "error": "timeout"}, "its response is an error"),
        ({"messages": [user()], "response": 'data: {"choices": ['}, "an event of its stream"),
        ({"messages": [user()], "response": 'event: a\ndata: {"b": 1}'}, "its stream has no end"),
        ({"messages": [user()], "response": {"candidates": []}}, "its response is of a format"),
        (
            {"messages": [user()], "response": "No.", "status": "failure"},
            "its response is an error",
        ),
        ({"messages": [user()], "response": "A", "cache_hit": True}, "a cache answered it"),
        ({"messages": [user("redacted-by-litellm")], "response": "A"}, "its text is redacted"),
        ({"traceId": "t", "type": "SPAN", "input": "a", "output": "b"}, "it is part of a trace"),
        ({"input": "Hi", "output": [{"type": "custom_tool_call"}]}, "it has an item of a type"),
        ({"messages": [user(), assistant([{"type": "mcp_tool_use"}])]}, "it has a block of a type"),
        ({"prompt": "a" * (5 << 20), "completion": "b"}, "its text is longer than 4 Mi"),
        ({"custom_id": "a", "body": {"messages": [user()]}}, "it is half of a batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_counted_with_its_reason_and_costs_no_other(read, line, reason):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    logs = read(b"\n".join([LINE.encode(), b"", line, LINE.encode()]))
    assert logs.main.num_turns == 2
    assert logs.skipped.total() == 1
    assert f"line 3: {reason}" in logs.notes()[0]
    with pytest.raises(StarSDError, match=f"(?s)found no answers.*line 1: {reason}"):
        read(line)


def test_a_gzip_file_that_is_still_being_written_gives_what_it_has(read):
    data = gzip.compress("".join(json.dumps(IDS | {"n": n}) + "\n" for n in range(5000)).encode())
    logs = read(data[:-20])
    assert logs.main.num_turns > 4500
    assert logs.skipped.total() == 1


SAID = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "output_text", "text": "Hello."}],
}
FORMS = {
    "messages": {"messages": [user(), assistant()]},
    "no tool calls": {"messages": [user(), assistant(tool_calls=[])]},
    "an open question": {"messages": [user(), assistant(), user()]},
    "parts": {
        "messages": [user([{"type": "text", "text": user()["content"]}])],
        "response": "Hello.",
    },
    "choices": {"messages": [user()], **chosen(assistant())},
    "a pair": {"request": {"messages": [user()]}, "response": chosen(assistant())},
    "JSON in JSON": {
        "request": json.dumps({"messages": [user()]}),
        "response": json.dumps(chosen(assistant())),
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": user()["content"]},
            {"from": "gpt", "value": "Hello."},
        ]
    },
    "Responses": {
        "request": {"input": user()["content"]},
        "response": {"output": [SAID], "error": None},
    },
    "Responses items": {
        "input": [user([{"type": "input_text", "text": user()["content"]}])],
        "output": [SAID],
    },
    "Alpaca": {"instruction": user()["content"], "input": "", "output": "Hello."},
    "a completion": {"prompt": ASKED, "completion": "Hello.<|im_end|>"},
    "options as a string": {"messages": [user(), assistant()], "chat_template_kwargs": '{"a": 1}'},
    "Langfuse": {
        "traceId": "t",
        "type": "GENERATION",
        "input": json.dumps([user()]),
        "output": json.dumps(assistant()),
    },
    "Langfuse, with whole bodies": {
        "trace_id": "t",
        "type": "GENERATION",
        "input": {"messages": [user()]},
        "output": json.dumps(chosen(assistant())),
    },
    "completions": {
        "request": {"prompt": ASKED},
        "response": {"choices": [{"text": "Hello.<|im_end|>"}]},
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_targets_text(read, renderer, form):
    assert texts(read([FORMS[form]]), renderer) == [(ASKED, "Hello.<|im_end|>")]


def test_langfuses_tables_name_their_model(read):
    logs = read([FORMS["Langfuse, with whole bodies"] | {"provided_model_name": "qwen"}])
    assert list(logs.models) == ["qwen"]


def test_a_batchs_files_are_joined_in_any_order(read, renderer):
    asked = [
        {"custom_id": name, "method": "POST", "body": {"messages": [user(name)]}} for name in "abc"
    ]
    replies = [{"custom_id": "b", "response": {"status_code": 500, "body": {}}, "error": None}]
    for name in "ca":
        body = chosen(assistant(name.upper()))
        replies.append(
            {"custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}
        )
    for logs in (read(asked, replies), read(replies, asked)):
        assert {(p.split("\n")[1][0], a[0]) for p, a in texts(logs, renderer)} == {
            ("a", "A"),
            ("c", "C"),
        }
        assert logs.skipped == {"its response is an error": 1}


def test_an_answer_that_is_json_is_not_taken_for_a_response(read, renderer):
    answer = '{"output": "x", "error": "none"}'
    assert answers(read([{"messages": [user()], "response": answer}]), renderer) == [answer]


def test_a_prefilled_answer_belongs_to_the_prompt(read, renderer):
    request = {"messages": [user(), assistant("Well,")], "continue_final_message": True}
    logs = read([{"request": request, "response": chosen(assistant(" yes."))}])
    assert texts(logs, renderer) == [(f"{ASKED}Well,", " yes.<|im_end|>")]


CALL = {"name": "find", "arguments": '{"id": 7}'}
CALLING = {
    "messages": {"messages": [user(), assistant(None, tool_calls=[{"function": CALL}])]},
    "Responses": {"input": "Hi", "output": [{"type": "function_call", **CALL}]},
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Hi"},
            {"from": "function_call", "value": json.dumps(CALL)},
        ]
    },
}


@pytest.mark.parametrize("form", CALLING)
def test_a_tool_calls_arguments_are_encoded_once(read, renderer, form):
    assert answers(read([CALLING[form]]), renderer) == ['find{"id": 7}']


def test_a_template_that_drops_tool_calls_is_an_error(read):
    with pytest.raises(StarSDError, match="--chat-template"):
        read([CALLING["messages"]], renderer=Renderer(DRAFT_MODEL, None))


def test_a_templates_own_reason_is_shown_and_kept_out_of_the_counts(read, tmp_path):
    path = tmp_path / "strict"
    path.write_text(
        "{% for m in messages %}"
        "{{ m.content if m.content != 'x' else raise_exception('No ' + m.content) }}{% endfor %}"
    )
    log = [{"messages": [user(text), assistant()]} for text in "xy"]
    logs = read(log, renderer=Renderer(DRAFT_MODEL, str(path)))
    assert logs.skipped == {"the chat template rejects it": 1}
    assert "(No x)" in logs.notes()[0]


def test_a_template_that_opens_the_reasoning_itself_still_gives_the_answer(
    read, renderer, tmp_path
):
    template = renderer.tokenizer.chat_template.replace("assistant\n", "assistant\n<think>\n")
    path = tmp_path / "thinking"
    path.write_text(template)
    logs = read([FORMS["messages"]], renderer=Renderer(DRAFT_MODEL, str(path)))
    assert texts(logs, renderer) == [(f"{ASKED}<think>\n", "Hello.<|im_end|>")]


tokens = st.lists(st.sampled_from([1, 256, 257]), min_size=1, max_size=8)


@given(st.lists(st.builds(Trace, tokens, tokens), max_size=5))
def test_a_conversation_gives_back_its_turns(traces):
    assert list(conversation_of(traces)) == traces
