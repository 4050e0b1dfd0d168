"""However a log lays its chats out, they give one replay."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starsd_vllm.evaluate.logs import rendering
from starsd_vllm.evaluate.logs.reader import read_logs
from tests.evaluate.test_logs import answers, assistant, chosen, user

CHAT = [user("a"), assistant("A"), user("b"), assistant("B"), user("c"), assistant("C")]


def chat_of(name, num_turns):
    turns = ((user(f"{name} asks {n}"), assistant(f"{name} hears {n}")) for n in range(num_turns))
    return [{"role": "system", "content": "Be brief."}, *itertools.chain(*turns)]


def conversations(logs):
    return [list(each) for each in logs.main]


@settings(max_examples=40, suppress_health_check=["function_scoped_fixture"])
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=12),
    st.sampled_from(["requests", "growing", "token ids"]),
    st.sampled_from(["as it came", "newest first", "shuffled"]),
    st.randoms(),
)
def test_every_layout_gives_the_same_conversations(read, arrivals, layout, order, rng):
    chats = {name: chat_of(name, arrivals.count(name)) for name in arrivals}
    expected = conversations(read([{"messages": each} for each in chats.values()]))
    records = []
    for time, name in enumerate(arrivals):
        turn = arrivals[:time].count(name)
        *before, answer = chats[name][: 3 + 2 * turn]
        prompt, output = expected[list(chats).index(name)][turn]
        record = {
            "requests": {"messages": before, "response": chosen(answer)},
            "growing": {"messages": [*before, answer]},
            "token ids": {"prompt_token_ids": prompt, "output_token_ids": output},
        }[layout]
        shows_order = layout != "token ids" and len(chats) < len(arrivals)
        needs_time = order == "shuffled" or (order == "newest first" and not shows_order)
        records.append(
            record | {"startTime": f"2026-03-01T10:00:{time:02}Z"} if needs_time else record
        )
    if order != "as it came":
        records = rng.sample(records, len(records)) if order == "shuffled" else records[::-1]
    assert conversations(read(records)) == expected


@pytest.mark.parametrize("layout", ["requests", "growing"])
def test_a_history_that_its_client_rewrites_is_not_replayed_again(read, renderer, layout):
    records = []
    for end in (1, 3, 5):
        before = [{"role": "system", "content": f"It is {end} o'clock."}, *CHAT[:end]]
        asked = {"messages": before, "response": chosen(CHAT[end])}
        records.append(asked if layout == "requests" else {"messages": [*before, CHAT[end]]})
    logs = read(records)
    assert answers(logs, renderer) == ["A", "B", "C"]
    assert len(conversations(logs)) == 1


def test_examples_are_no_answers_and_a_chat_that_comes_twice_counts_twice(read, renderer):
    requests = [{"messages": [*CHAT[:4], user(name)], "response": name} for name in "xy"]
    transcripts = [{"messages": [*CHAT[:4], user(name), assistant(name)]} for name in "xy"]
    assert answers(read(requests), renderer) == answers(read(transcripts), renderer) == ["x", "y"]
    assert answers(read(2 * [{"messages": CHAT}]), renderer) == 2 * ["A", "B", "C"]


def test_chats_with_one_turn_in_common_are_both_whole(read, renderer):
    other = [user("x"), assistant("X"), *CHAT[4:], user("y"), assistant("Y")]
    assert answers(read([{"messages": CHAT}, {"messages": other}]), renderer) == [*"ABCXCY"]


def test_each_choice_is_an_answer_and_each_model_has_its_own(read, renderer):
    several = {"choices": [{"message": assistant(text)} for text in "ABC"], "model": "big"}
    log = [{"messages": CHAT[:2], "model": "small"}, {"messages": CHAT[:1], "response": several}]
    logs = read(log)
    assert list(logs.models) == ["big", "small"]
    assert answers(logs, renderer) == ["A", "B", "C"]
    only = read(log, model="small")
    assert list(only.models) == ["small"]
    assert only.missed == {}


def test_a_long_chat_is_rendered_in_linear_time_and_as_a_whole_one_would_be(
    read, renderer, monkeypatch
):
    sizes = []
    render = renderer._render

    def noting_sizes(chat, messages, **how):
        sizes.append(len(messages))
        return render(chat, messages, **how)

    monkeypatch.setattr(renderer, "_render", noting_sizes)
    log = [{"messages": chat_of("long", 80)}]
    found = conversations(read(log))
    assert max(sizes) < 3 * rendering.WINDOW
    monkeypatch.setattr(rendering, "WINDOW", 1000)
    assert conversations(read(log)) == found


def test_reading_stops_after_the_record_that_brings_enough_answers(renderer, tmp_path):
    path = tmp_path / "log"
    path.write_text(3 * '{"prompt": "a", "completion": "b"}\n' + "broken")
    with read_logs([str(path)], renderer, max_turns=2) as logs:
        assert (logs.main.num_turns, logs.skipped) == (2, {})
