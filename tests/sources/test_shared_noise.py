"""The service's guesses for a target that samples with a known seed."""

import numpy as np
import pytest

from starsd_vllm import DraftClient, StarSDError
from starsd_vllm.drafting import noise
from starsd_vllm.models.interface import NUM_TOP_TOKENS, Candidates
from tests.support import toy
from tests.support.simulation import EXACT, Engine, World

SEED = -(1 << 40) - 7
# The chances of the toy's four candidates in two targets. The first is like the toy.
ALIKE = [0.75, 0.15, 0.099, 0.001]
UNLIKE = [0.5, 0.01, 0.01, 0.48]


def sample(history, seed, chances):
    ids = toy.predict(np.array([history[-3:]])).ids[0, : len(chances)].tolist()
    added = noise.of_vocabulary(seed, len(history), toy.VOCAB_SIZE)[ids]
    return ids[int((np.log(chances) + added).argmax())]


def run(engine, told_seed, chances=ALIKE, prompt_len=20, num_tokens=600, verify_s=0):
    """Return the tokens per step, and each verified draft token's confidence and fate."""
    engine.open("a", list(range(prompt_len)), seed=told_seed)
    history = engine.histories["a"]
    judged = []
    num_steps = 0
    while len(history) < prompt_len + num_tokens:
        tokens = []
        confidences = engine.sessions["a"].confidences
        for drafted, confidence in zip(engine.drafts["a"], confidences, strict=True):
            tokens.append(sample(history + tokens, SEED, chances))
            judged.append((confidence / 255, tokens[-1] == drafted))
            if tokens[-1] != drafted:
                break
        else:
            tokens.append(sample(history + tokens, SEED, chances))
        engine.say("a", tokens)
        engine.sleep(verify_s)
        num_steps += 1
    return num_tokens / num_steps, np.array(judged)


def rate(told_seed, options=EXACT, **how):
    return run(Engine(World(), **options), told_seed, **how)[0]


@pytest.mark.parametrize("prompt_len", [20, 900], ids=["short", "longer than the window"])
def test_a_model_like_its_target_foresees_nearly_every_sample(prompt_len):
    """Each answer also slides its window a few times."""
    assert rate(None, prompt_len=prompt_len) < 3.3 < 4.3 < rate(SEED, prompt_len=prompt_len)


def test_look_ahead_foresees_them_too():
    how = {"options": EXACT | {"timeout_ms": 0}, "verify_s": 0.1}
    assert rate(None, **how) < 3.3 < 4.2 < rate(SEED, **how)


@pytest.mark.parametrize(
    ("told_seed", "chances"),
    [(SEED + 1, ALIKE), (SEED, UNLIKE), (SEED, [1, 1e-9, 1e-9, 1e-9])],
    ids=["the wrong seed", "a poorly matched model", "a target that keeps only its best token"],
)
def test_noise_that_does_not_help_is_soon_ignored(told_seed, chances):
    engine = Engine(World(), **EXACT)
    run(engine, told_seed, chances, prompt_len=30, num_tokens=300)
    noisy, _ = run(engine, told_seed, chances, num_tokens=1000)
    assert noisy > 0.99 * rate(None, chances=chances, num_tokens=1000)


def test_one_engines_wrong_seeds_do_not_change_anothers_weights():
    world = World()
    misled = Engine(world, **EXACT)
    told = Engine(world, **EXACT)
    run(misled, SEED + 1)
    assert run(told, SEED, num_tokens=200)[0] > 0.95 * rate(SEED, num_tokens=200)


def test_an_engine_does_not_inherit_the_weights_of_one_that_has_left():
    world = World()
    misled = Engine(world, **EXACT)
    run(misled, SEED + 1)
    [index] = [engine.index for engine in world.core.registry.all_engines()]
    world.core.revoke("")
    told = Engine(world, **EXACT)
    assert [engine.index for engine in world.core.registry.all_engines()] == [index]
    assert run(told, SEED, num_tokens=200)[0] > 0.95 * rate(SEED, num_tokens=200)


@pytest.fixture
def flat_model(monkeypatch):
    """The toy with 16 tokens, of nearly equal chances. Returns those."""
    chances = np.linspace(1.2, 0.8, NUM_TOP_TOKENS, dtype=np.float32) / NUM_TOP_TOKENS
    monkeypatch.setattr(toy, "CHANCES", chances)
    return chances


def test_the_noise_lifts_tokens_from_beyond_the_first_eight(flat_model):
    """Those eight have only half of the samples, which would make under 2 tokens a step."""
    assert rate(SEED, chances=flat_model) > 3.5


def test_a_token_that_only_the_index_offers_is_guessed_as_often_as_it_is_likely(flat_model):
    engine = Engine(World(), **EXACT | {"ngram": True})
    text = list(range(100, 140))
    state = engine.world.source.state

    def first_guess(seed):
        engine.open("a", text + text[:33], seed=seed)
        engine.say("a", text[33:34], k=1)
        engine.sleep(0.1)
        [slot] = engine.world.sessions.engine_by_slot
        trunk = state.guesses[state.sessions[slot]["trunk"]]
        return trunk["tokens"][0, 0], trunk["confidences"][0, 0] / 255

    token, chance = first_guess(None)
    assert token == text[34]
    share = np.mean([first_guess(seed)[0] == token for seed in range(300)])
    assert chance <= share < chance + 0.25


def test_a_wide_margin_is_sure_and_a_narrow_one_is_not():
    _, judged = run(Engine(World(), **EXACT), SEED, [0.5, 0.3, 0.1, 0.1], num_tokens=1500)
    for part in (judged[judged[:, 0] > 0.9], judged[judged[:, 0] < 0.6]):
        confidence, accepted = part.mean(0)
        assert len(part) > 50
        assert accepted == pytest.approx(confidence, abs=0.1)


def test_probabilities_that_are_not_numbers_do_not_spoil_later_drafts(monkeypatch):
    engine = Engine(World(), **EXACT)
    predict = toy.predict
    with monkeypatch.context() as patch:
        patch.setattr(
            toy, "predict", lambda x: Candidates(predict(x).ids, predict(x).probs * np.nan)
        )
        run(engine, SEED, num_tokens=20)
    assert run(engine, SEED)[0] > 4.2


@pytest.mark.parametrize("seed", [1 << 63, -(1 << 63) - 1, 1.5, "7"])
def test_a_client_refuses_a_seed_that_vllm_could_not_have(seed):
    with DraftClient(None, toy.VOCABULARY) as client, pytest.raises(StarSDError, match="seed"):
        client.open("a", [1], temperature=1, seed=seed)
