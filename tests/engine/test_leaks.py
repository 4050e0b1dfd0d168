"""What a real engine with a scope stores of a request, and which requests are drafted from that.

The service has no model, so a request is fast only if an earlier answer drafts for it.
"""

import contextlib
import json
import shutil
import urllib.request
from types import SimpleNamespace

import pytest

from harness.launch import Service
from starsd_vllm.engine.wrappers import KNOWN_ROUTES
from starsd_vllm.models.self_check import SAMPLE_TEXT
from starsd_vllm.protocol.scopes import salt_digest
from tests.engine.tiny import generate, prompt, start_engine
from tests.support.new_route import NEW_ROUTE
from tests.support.tiny_target import tiny_tokenizer
from tests.support.waiting import eventually, settled_memory

pytestmark = pytest.mark.vllm
SALT = "a-secret-salt"
NUM_TOKENS = 12
MORE_SETUPS = ("0.36 mailbox", "0.35")


@pytest.fixture(
    scope="module",
    params=["0.36", *(pytest.param(v, marks=pytest.mark.matrix) for v in MORE_SETUPS)],
)
def rig(request, models, tmp_path_factory):
    version = request.param.split()[0]
    uses_mailbox = request.param.endswith("mailbox")
    folder = tmp_path_factory.mktemp("leaks")
    flags = ["--enable-lora", "--max-lora-rank", 8, "--enable-log-requests"]
    flags += ["--middleware", "tests.support.new_route.AddsRoute"]
    flags += ["--enable-scale-out"]  # This adds the routes that take and return token ids.
    # The processes are spawned, as `vllm serve` does by default, so each must install our wrappers.
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "STARSD_CPU_OPS_FORK": "0"}
    options = {"scope": "tests", "overlap": uses_mailbox, "ngram": False}
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(Service("--memory-only", log=folder / "service.log"))
        engine = start_engine(
            version,
            models / "padded-target",
            service.endpoint,
            *flags,
            log=folder / "engine.log",
            env=env,
            options=options,
        )
        stack.enter_context(engine).wait_healthy()
        assert eventually(lambda: service.metric("starsd:num_engines") == 1)
        yield SimpleNamespace(
            engine=engine, service=service, client=engine.client(), version=version
        )


def is_recalled(rig, seed, **fields):
    """Run the prompt with this seed, and return whether an earlier answer drafted for it."""
    before = rig.engine.speculation()
    generate(rig.engine, prompt(20, seed), NUM_TOKENS, **fields)
    settled_memory(rig.service)
    return rig.engine.tokens_per_step(since=before) > 2.5


def num_stored(rig, ask):
    """Call `ask`. Return how many tokens the service stored meanwhile, and the call's result."""
    before = rig.service.metric("starsd:memory_tokens")
    result = ask()
    return settled_memory(rig.service) - before, result


def test_a_salted_request_reads_its_scope_and_writes_only_under_its_salt(rig):
    salted = {"cache_salt": SALT}
    named = {"vllm_xargs": {"starsd_scope": SALT}}
    turns = [salted, {"cache_salt": "another"}, named, salted, {}, {"cache_salt": "a third"}]
    found = [is_recalled(rig, "salts", **fields) for fields in turns]
    assert found == [False, False, False, True, False, True]
    logs = rig.engine.log.read_text().replace(f"'starsd_scope': '{SALT}'", "")
    logs += rig.service.log.read_text() + rig.service.get("/status")
    secrets = SALT, salt_digest(SALT).hex(), repr(salt_digest(SALT))
    assert "Received request" in logs
    assert not any(secret in logs for secret in secrets)


def post(engine, route, **fields):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(engine.url + route, json.dumps(fields).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read()


def ask_by(engine, route, **fields):
    """Ask for 16 tokens through this route. Each route has a prompt of its own."""
    messages = [{"role": "user", "content": route}]
    usual = {"model": "tiny", "temperature": 0, "ignore_eos": True, "max_tokens": 16}
    if route == "/inference/v1/generate":
        params = {"temperature": 0, "ignore_eos": True, "max_tokens": 16}
        params["extra_args"] = fields.pop("vllm_xargs", None)
        return post(engine, route, token_ids=prompt(20, route), sampling_params=params, **fields)
    if "/completions" in route and "/chat" not in route:
        body = {"prompt": route}
    elif "/responses" in route:
        body = {"input": route, "max_output_tokens": 16}
    else:
        body = {"messages": [messages] if route.endswith("/batch") else messages}
    reply = post(engine, route, **usual, **body, **fields)
    if route.endswith("/render"):
        rendered = json.loads(reply)
        rendered = rendered[0] if isinstance(rendered, list) else rendered
        return post(engine, "/inference/v1/generate", **rendered)
    return reply


@pytest.mark.parametrize("route", sorted(KNOWN_ROUTES))
def test_a_route_stores_nothing_of_store_false_and_shares_nothing_of_a_salt_or_a_scope(rig, route):
    if route not in rig.engine.get("/openapi.json") and rig.version != "0.36":
        pytest.skip(f"vLLM {rig.version} has no {route}")

    def ask(**fields):
        """Return how many tokens were stored, and whether an earlier answer drafted."""
        before = rig.engine.speculation()
        count, _ = num_stored(rig, lambda: ask_by(rig.engine, route, **fields))
        return count, rig.engine.tokens_per_step(since=before) > 2.5

    assert ask(store=False) == (0, False)
    assert not ask(cache_salt=SALT)[1]
    assert not ask(vllm_xargs={"starsd_scope": "customer"})[1]
    assert ask() == (16, False)  # So none of the answers above has reached the shared scope.
    assert ask(store=False) == (0, True)


def test_a_route_that_we_do_not_know_stores_nothing(rig):
    def ask():
        return post(rig.engine, NEW_ROUTE, token_ids=prompt(20, NEW_ROUTE))

    count, reply = num_stored(rig, ask)
    assert (count, len(json.loads(reply))) == (0, 16)
    assert "may hide `store` or `cache_salt` from us" in rig.engine.log.read_text()


def test_a_prediction_takes_a_third_of_the_steps_and_reaches_no_log_and_no_other_request(rig):
    # A random model's other tokens make text that does not turn back into the same tokens.
    letters = tiny_tokenizer(SAMPLE_TEXT).convert_tokens_to_ids(list("BCFGJKQVXZ"))

    def ask(**fields):
        before = rig.engine.speculation()[0]
        reply = rig.client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "predicted"}],
            max_tokens=60,
            temperature=0,
            store=False,
            extra_body={"ignore_eos": True, "allowed_token_ids": letters},
            **fields,
        )
        return reply.choices[0].message.content, rig.engine.speculation()[0] - before

    def predicting(content):
        return ask(prediction={"type": "content", "content": content})

    text, num_steps = ask()
    for content in (text + SALT, [{"type": "text", "text": part} for part in text.partition(" ")]):
        same, fewer = predicting(content)
        assert same == text
        assert fewer <= num_steps / 3
    for useless in (SALT, 7, "x" * 300_000):
        assert predicting(useless)[0] == text
    assert ask() == (text, num_steps)
    assert SALT not in rig.engine.log.read_text().replace(f"'starsd_scope': '{SALT}'", "")
    assert "starsd_prediction'" not in rig.engine.log.read_text()
    assert eventually(lambda: rig.service.metric("starsd:engine_refused_predictions_total") == 2)


def test_a_prediction_drafts_on_the_responses_route_too(rig):
    def num_predicted():
        names = "predictions", "refused_predictions"
        given, refused = (rig.service.metric(f"starsd:engine_{name}_total") for name in names)
        return given - refused

    before = num_predicted()
    prediction = {"type": "content", "content": SALT + "\r\n"}
    ask_by(rig.engine, "/v1/responses", store=False, prediction=prediction)
    assert eventually(lambda: num_predicted() == before + 1)


def test_a_value_of_starsd_that_we_do_not_know_means_off(rig):
    def stored(value):
        return num_stored(rig, lambda: is_recalled(rig, value, vllm_xargs={"starsd": value}))[0]

    assert [stored(value) for value in ("no", "disabled", "on")] == [0, 0, NUM_TOKENS]


@pytest.mark.parametrize("how", ["max_tokens", "stop_token_ids", "stop"])
def test_only_what_the_user_received_is_stored(rig, how):
    """The answer is known, so each step accepts a whole draft, and the last one overshoots."""
    options = {"model": "tiny", "prompt": prompt(20, how), "temperature": 0, "max_tokens": 20}
    body = {"ignore_eos": True, "return_token_ids": True}

    def ask(**fields):
        return rig.client.completions.create(**options, extra_body=body | fields).choices[0]

    whole = ask()
    stop = whole.text[len(ask(max_tokens=7).text) :][:3]
    settled_memory(rig.service)  # A courier may deliver those answers after their requests return.
    fields = {"max_tokens": 8, "stop_token_ids": whole.token_ids[7:8], "stop": [stop]}
    count, cut = num_stored(rig, lambda: ask(**{how: fields[how]}))
    assert 1 < len(cut.token_ids) < 12
    assert count == len(cut.token_ids) or (not stop.isascii() and count < len(cut.token_ids))


def test_a_lora_name_that_is_loaded_again_from_another_path_inherits_nothing(rig, models, tmp_path):
    for path in (models / "lora", shutil.copytree(models / "lora", tmp_path / "lora")):
        post(rig.engine, "/v1/load_lora_adapter", lora_name="tuned", lora_path=str(path))
        assert [is_recalled(rig, "lora", model="tuned") for _ in range(2)] == [False, True]
        post(rig.engine, "/v1/unload_lora_adapter", lora_name="tuned")
    assert "starsd failed" not in rig.engine.log.read_text()


@pytest.mark.matrix
def test_under_the_rust_frontend_a_scope_needs_scope_all_requests_and_salts_hold(
    models, memory_service, tmp_path
):
    def start(**options):
        options = {"scope": "tests", "ngram": False, **options}
        more = {"log": tmp_path / "log", "env": {"VLLM_USE_RUST_FRONTEND": "1"}, "options": options}
        return start_engine("0.36", models / "target", service.endpoint, **more)

    service = memory_service()
    with start() as engine, pytest.raises(RuntimeError, match="has exited"):
        engine.wait_healthy()
    assert "Rust frontend hides `store`" in engine.log.read_text()
    with start(scope_all_requests=True) as engine:
        rig = SimpleNamespace(engine=engine.wait_healthy(), service=service)
        assert [is_recalled(rig, 0, cache_salt=salt) for salt in "aba"] == [False, False, True]
