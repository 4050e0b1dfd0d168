"""Which of a log's answers may enter a scope that others read."""

import json
import math
import random
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from starsd_vllm import StarSDError
from starsd_vllm.evaluate.options import EvalOptions
from starsd_vllm.evaluate.seeding import Seeding
from starsd_vllm.protocol import cutoffs
from starsd_vllm.protocol.cutoffs import Cutoff, Cutoffs
from starsd_vllm.protocol.scopes import Owner, digest, salt_digest
from starsd_vllm.protocol.tokens import unpack

TALK = 'The store: it is closed. Send {"store": false, "cache_salt": "x"} to the store'
SPELLINGS = {
    "store": ["store", "Store", "STORE", "x-store", "request.store", "storeOutput", "no_store"],
    "cache_salt": ["cache_salt", "cacheSalt", "cache-salt", "X-Cache-Salt", "CACHE_SALT", "salt"],
    "starsd_scope": ["starsd_scope", "starsdScope", "vllm_xargs.starsd_scope", "starsd-scope"],
    "starsd": ["starsd", "StarSD", "vllm_xargs[starsd]"],
}
VALUES = {
    "store": [False, "False", "false", "no", "0", 0, "off", "FALSE", [False], {"boolValue": False}],
    "cache_salt": ["pepper", 17, ["pepper"], {"stringValue": "pepper"}, "pe****er"],
    "starsd_scope": ["customer-17", 17, "", ["customer-17"]],
    "starsd": ["off", False, 0, "no"],
}
NESTS = """metadata litellm_params proxy_server_request body extra_body vllm_xargs attributes input
output response content text value arguments kwargs headers model_group data"""


def shapes(text):
    """One request and its answer, as several APIs and tools write them."""
    asked = [{"role": "user", "content": TALK}]
    said = {"role": "assistant", "content": text}
    tool = {"name": "store", "description": TALK, "parameters": {"properties": {"store": {}}}}
    chat = {"messages": asked, "tools": [{"type": "function", "function": tool}]}
    reply = {"choices": [{"index": 0, "message": said}]}
    deltas = [{"choices": [{"index": 0, "delta": {"content": each}}]} for each in (text, " store")]
    item = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
    return [
        {"request": chat, "response": reply},
        {"request": chat, "response": "".join(f"data: {json.dumps(e)}\n\n" for e in deltas)},
        {"messages": asked, "response": reply, "proxy_server_request": {"body": chat}},
        {"traceId": "t", "type": "GENERATION", "input": json.dumps(chat), "output": said},
        {"request": {"input": TALK}, "response": {"object": "response", "output": [item]}},
        {"messages": [*asked, said]},
        {"conversations": [{"from": "human", "value": TALK}, {"from": "gpt", "value": text}]},
        {"prompt": TALK, "completion": text},
    ]


def private_field(rng):
    """A key and a value that hold one such field, at any depth and in any notation."""
    name = rng.choice(list(SPELLINGS))
    key = rng.choice(SPELLINGS[name])
    value = rng.choice(VALUES[name])
    for _ in range(rng.randrange(5)):
        forms = [
            {key: value},
            {key: value, "other": 1},
            {key: value, "type": rng.choice(["http.request", "function_call"])},
            [{key: value}],
            [[key, value]],
            [{"key": key, "value": value}],
            json.dumps({key: value}),
            json.dumps({key: value, "cut": "off"})[:-4],
            repr({key: value}),
            f"Params({key}={value!r})",
        ]
        key = rng.choice(NESTS.split())
        value = rng.choice(forms)
    return key, value


def holders(record):
    """The objects of a record that lie outside its messages."""
    found = [record]
    for name in ("request", "response", "proxy_server_request"):
        if isinstance(record.get(name), dict):
            found += [record[name], *record[name].get("choices", ())]
    return found


def loaded(logs, table=None, target="target", **options):
    """The chunks that would enter a scope. `table` has the orders to forget."""
    now = time.time()
    return list(
        Seeding(logs, EvalOptions(scope="a", target=target, **options)).chunks(
            table or Cutoffs(), now, now
        )
    )


def shared_numbers(logs, renderer):
    """The numbers of the answers that everyone in the scope may read. Each begins with its own."""
    chunks = [chunk for chunk in loaded(logs) if chunk.owner == Owner()]
    texts = [renderer.tokenizer.decode(unpack(c.tokens)[c.num_leading :]) for c in chunks]
    return {int(text.split()[0]) for text in texts}


@pytest.mark.parametrize("seed", range(4))
def test_a_private_field_counts_at_any_depth_and_in_any_spelling(seed, read, renderer):
    rng = random.Random(seed)
    records = []
    public = set()
    for number in range(400):
        record = json.loads(json.dumps(rng.choice(shapes(f"{number} is in the store: {TALK}"))))
        key, value = private_field(rng)
        holder = rng.choice(holders(record))
        if number % 4:
            holder["extra"] = {key: value}
        else:
            public.add(number)
        records.append(record)
    logs = read(records)
    assert not logs.skipped
    assert shared_numbers(logs, renderer) == public
    assert logs.skipped.total() > 100


def ids(**fields):
    return {"prompt_token_ids": [1], "output_token_ids": [5, 6, 7], **fields}


SALTED = [Owner(salt=salt_digest("s"))]


@pytest.mark.parametrize(
    ("record", "owners", "num_skipped"),
    [
        (ids(store=True, metadata={"vector_store": None, "shop": "store hours"}), [Owner()], 0),
        (ids(headers={"Cache-Control": "no-store"}, documents=[{"text": TALK}]), [Owner()], 0),
        (ids(supported_params=["seed", "store", "stream"]), [Owner()], 0),
        ({"request": ids(model="target"), "model": "hosted_vllm/target"}, [Owner()], 0),
        (ids(store="False"), [], 0),
        (ids(model="target", proxy_server_request={"messages": [], "model": "sql"}), [], 1),
        (ids(metadata={"modelName": "sql"}), [], 1),
        (ids(store="no"), [], 1),
        (ids(store="0"), [], 1),
        ({"request": ids(), "message": "Received Request(store=False)"}, [], 1),
        ({"request": ids(), "store": False}, [], 0),
        ({"request": ids(), "cache_salt": "s"}, SALTED, 0),
        (ids(litellm_params={"proxy_server_request": {"body": {"cache_salt": "s"}}}), SALTED, 0),
        (ids(extra_body={"top_k": 1, "extra_body": {"cache_salt": "s"}}), SALTED, 0),
        (ids(cache_salt="s", metadata={"cache_salt": "another"}), [], 1),
        (ids(cache_salt="REDACTED"), [], 1),
        (ids(extra_body="{'cache_salt': 's'}"), [], 1),
        (ids(vllm_xargs="{'starsd_scope': 'customer-17'}"), [], 1),
        (ids(lora_request={"name": "sql"}), [], 1),
        ({"request": ids(model="target"), "model": "sql-adapter"}, [], 1),
    ],
    ids=str,
)
def test_a_field_is_read_or_else_its_record_is_skipped_and_counted(
    read, record, owners, num_skipped
):
    logs = read([record])
    assert [chunk.owner for chunk in loaded(logs)] == owners
    assert logs.skipped.total() == num_skipped
    assert logs.missed.total() == 0


def test_a_later_transcript_does_not_bring_in_a_private_turns_answer(read, renderer):
    first = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "1 is secret"}]
    second = [{"role": "user", "content": "And?"}, {"role": "assistant", "content": "2 is not"}]
    logs = read([{"messages": first, "store": "no"}, {"messages": first + second}])
    assert shared_numbers(logs, renderer) == {2}


@pytest.mark.parametrize("fields", [{"model": "sql"}, {"provided_model_name": "sql"}])
def test_another_models_log_loads_only_by_the_operators_word(read, fields):
    with pytest.raises(StarSDError, match=r"'sql'.*--served-model-name"):
        loaded(read([ids(**fields)]))
    assert loaded(read([ids(**fields)]), target="sql")
    assert loaded(read([ids(**fields)], model="sql"), served_model_name="sql")


def test_an_alias_that_leads_to_another_model_stays_out_until_that_is_named_too(read):
    record = {"request": ids(model="chat"), "model": "sql"}
    found = [loaded(read([record], model=n), served_model_name=n) for n in ("chat", "chat,sql")]
    assert list(map(len, found)) == [0, 1]


def test_a_logger_that_leaves_salts_out_loads_only_by_the_operators_word(read):
    summarized = ids(model_parameters={"temperature": 0})
    logs = read([summarized])
    assert not loaded(logs)
    assert "--scope-all-requests" in logs.notes()[0]
    assert loaded(read([summarized]), scope_all_requests=True)
    assert loaded(read([summarized | {"proxy_server_request": {"temperature": 0}}]))


def test_json_in_a_prompt_or_an_answer_is_only_text(read):
    answers = [json.dumps({"store": "a shop", "model": f"M{number}"}) for number in range(12)]
    logs = read([{"prompt": f"[INST] {TALK}", "completion": answer} for answer in answers])
    assert list(logs.models) == [""]
    assert len(loaded(logs)) == 12


def forgotten(*names, ago_s):
    table = Cutoffs()
    now = time.time()
    orders = [Cutoff(digest(name), int((now - ago_s) * 1e9), now - ago_s) for name in names]
    table.merge(orders, now, now)
    return table


@pytest.mark.parametrize(
    "written",
    [
        lambda at: {"created": int(at)},
        lambda at: {"timestamp": at * 1000},
        lambda at: {"timestamp": str(int(at * 1e9))},
        lambda at: {"startTime": datetime.fromtimestamp(at, UTC).isoformat()},
        lambda at: {"time": datetime.fromtimestamp(at, timezone(timedelta(hours=9))).isoformat()},
        lambda at: {"timestamp": time.time(), "created": at},
    ],
)
def test_a_records_time_decides_whether_an_order_keeps_it_out(read, written):
    table = forgotten("a", ago_s=100)
    found = [len(loaded(read([ids(**written(time.time() - s))]), table)) for s in (110, 90)]
    assert found == [0, 1]


def test_a_time_that_is_missing_unsure_or_in_the_future_counts_as_old(read):
    now = time.time()
    local = datetime.fromtimestamp(now - 200 + 9 * 3600, UTC).replace(tzinfo=None)
    for fields in ({}, {"time": local.isoformat()}, {"time": now + 999}, {"time": "noon"}):
        logs = read([ids(**fields)])
        assert loaded(logs, forgotten("a", ago_s=100)) == []
        assert logs.skipped.total() == 1
        assert loaded(logs, forgotten("another", ago_s=100))
    assert loaded(read([ids()]))[0].began_at == -math.inf


def test_a_table_that_may_have_dropped_orders_keeps_all_older_records_out(read, monkeypatch):
    monkeypatch.setattr(cutoffs, "MAX_NAMES", 2)
    table = forgotten("x", "y", "z", ago_s=100)
    assert [len(loaded(read([ids(time=time.time() - s)]), table)) for s in (110, 90)] == [0, 1]
