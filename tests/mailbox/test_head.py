"""The drafter inside and past a head, with the real kernels and a stand-in for the head."""

import random

import numpy as np
import pytest
import torch

from benchmarks.support import head_rule
from harness.launch import free_port
from starsd_vllm.client.choice import Rules
from starsd_vllm.client.pacing import WaitRule
from starsd_vllm.client.session import ORIGINS, Access
from starsd_vllm.drafting import mixer
from starsd_vllm.drafting.host import AnswerIndex, Drafter
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox.edits import Sampled
from starsd_vllm.mailbox.head_kernels import FITTED
from starsd_vllm.mailbox.layout import STAMP_SHIFT, WAIT_RULE, stamp
from starsd_vllm.protocol import guesses
from starsd_vllm.protocol.chunks import Chunk
from starsd_vllm.protocol.scopes import Owner
from starsd_vllm.protocol.tokens import num_common, pack
from tests.mailbox.rig import OURS, Rig, StandInHead, saying
from tests.mailbox.test_kernels import give
from tests.support import toy
from tests.support.driver import answer, connect
from tests.support.interpreter import shuffled_blocks
from tests.support.slots import Worker
from tests.support.toy import VOCAB_SIZE
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
THEIRS = [9, 9, 9, 9]
# After one more token, a 4, the drafter is sure of OURS.
KNOWN = [*[*range(20, 36), 4, *OURS] * 2, *range(20, 36)]
EITHER = pytest.mark.parametrize("mixes", [True, False])


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def head_of(worker):
    step = worker.steps.current
    return StandInHead(step.device, step.histories, worker.slots)


def fitted(head):
    return head.beside.weights[FITTED.value].cpu().clone()


@EITHER
def test_in_any_order_of_blocks_the_kernels_draft_and_learn_as_the_hosts_form(mixes):
    rng = random.Random(0)
    weights = head_rule.Weights()
    kinds = set()
    phrases = [rng.choices(range(12), k=rng.randint(3, 20)) for _ in range(4)]
    texts = {tag: [t for _ in range(40) for t in rng.choice(phrases)] for tag in "ab"}
    table = 2 * torch.randn(13, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    table[:, :12] += 6
    table[:, 3] = -torch.inf

    def logits_after(tag, before):
        return table[min([*rig.slots.histories[tag], *before][-1], 12)].clone()

    def expected(tag, places):
        tokens = []
        sure = []
        for _ in range(3):
            logits = logits_after(tag, tokens).log_softmax(0).double().numpy()
            if mixes:
                places.append(place := weights.mix(host, slots[tag], tokens, logits.__getitem__))
                logits[place.ids] = place.log_probs
                best = place.chances.max(initial=0)
                sure.append(round(255 * best) if best > 0.5 else None)
            tokens.append(int(logits.argmax()))
        if not mixes:
            return head_rule.swapped(host, slots[tag], tokens, 5)
        more, confidences = head_rule.continued(host, slots[tag], tokens, 5)
        return tokens + more, sure + confidences

    with Rig(k=5, scope="a") as rig, shuffled_blocks(rng):
        ours = rig.device.drafter
        head = StandInHead.on(rig, num_tokens=3, mixes=mixes)
        host = Drafter(VOCAB_SIZE, (1024, 1024))
        answers = AnswerIndex(ours.capacity, ours.labels)
        chunks = [Chunk(1, 0, 0, pack(texts["a"][-60:]), ours.labels.now, Owner())]
        rig.feed.add(chunks), answers.add(chunks)
        slots = {
            tag: host.open(pack(text[:20]), True, answers, Owner()) for tag, text in texts.items()
        }
        for tag, text in texts.items():
            rig.add(tag, text[:20])
        said = {tag: text[20:21] for tag, text in texts.items()}
        places = {"a": [], "b": []}
        for _ in range(10):
            drafts = head.step(said, logits_after)
            host.append([*slots.values()], [*map(pack, said.values())])
            weights.learn(
                [each for tag in said for each in zip(places[tag], said[tag], strict=False)]
            )
            for row, (tag, text) in enumerate(texts.items()):
                tokens, sure = expected(tag, places.setdefault(tag, places.pop(tag)[:0]))
                assert drafts[tag] == [*tokens, 0, 0, 0, 0][:5]
                chances = [0.5 if each is None else each / 255 for each in [*sure, 0, 0, 0, 0][:5]]
                [told] = mixer.for_budget(np.array([chances]))
                assert head.out.confidences[row].tolist() == pytest.approx(told, abs=0.005)
                kinds.update(each is None for each in sure[:3])
                ahead = text[len(rig.slots.histories[tag]) :]
                said[tag] = ahead[: num_common(pack(drafts[tag]), pack(ahead)) + 1]
    assert kinds == {True, False}
    np.testing.assert_allclose(fitted(head), weights.values, atol=1e-3)
    assert (tuple(weights.values) != mixer.HEAD_WEIGHTS) == mixes


@EITHER
def test_a_long_match_overrules_a_sure_head_outside_its_vocabulary_and_goes_on(rig, mixes):
    rig.add("known", KNOWN), rig.add("new", [1]), rig.add("still being read", KNOWN)
    said = {"known": [4], "new": [2], "still being read": []}
    drafts = StandInHead.on(rig, mixes=mixes).step(said, saying(THEIRS, 0.999))
    assert list(drafts.values()) == [OURS, [9, 9, 0, 0], [9, 9, 0, 0]]
    final_drafts = rig.mailbox.read_final_drafts(rig.mailbox.launched, [0, 1])
    assert [ORIGINS[each] for each in final_drafts.origins] == ["engine", "head"]
    assert final_drafts.drafts[0] == pack(OURS)
    rig.step({"known": [*OURS, 1], "new": [9, 9, 1], "still being read": [1]})
    counters = rig.mailbox.counters()
    names = "compared_drafts", "compared_accepted_tokens", "alone_accepted_tokens"
    assert [counters[name] for name in names] == [2, 4 + 2, 0 + 2]


def test_a_head_that_keeps_a_state_of_its_hidden_tokens_is_only_continued(rig):
    rig.add("a", KNOWN)
    head = StandInHead.on(rig, mixes=False, may_swap=False)
    assert head.step({"a": [4]}, saying([20, 21]))["a"] == [20, 21, 22, 23]


def test_the_other_ranks_get_the_same_logits(rig):
    rig.add("a", KNOWN)
    head = StandInHead.on(rig, num_tokens=1)
    head.step({"a": [4]}, saying(THEIRS))
    head.edits.edit(logits := saying(THEIRS)("a", [])[None].to(head.logits[0].device))
    assert (logits.argmax().item(), torch.equal(logits, head.logits[0])) == (OURS[0], True)


def test_a_drafter_that_is_often_wrong_loses_its_say_but_never_for_a_seeded_request():
    with Rig(max_len=2048) as rig:
        head = StandInHead.on(rig, num_tokens=1, samples=True)

        def first_logits(access):
            rig.add("probe", KNOWN[21:], access, temperature=1.0)
            head.step({"probe": [4]}, saying(THEIRS, 0.7), k=1)
            rig.finish("probe")
            return head.logits[0].clone()

        before = {access: first_logits(access) for access in (Access.NONE, Access.ALL)}
        for access in [Access.NONE, *[Access.ALL] * 12]:
            rig.add("wrong", KNOWN[21:], access)
            for token in (4, 9):
                head.step({"wrong": [token]}, saying(THEIRS, 0.7), k=1)
            rig.finish("wrong")
            assert (fitted(head).tolist() == pytest.approx(mixer.HEAD_WEIGHTS)) == (not access)
        assert torch.equal(first_logits(Access.NONE), before[Access.NONE])
        assert [each.argmax() for each in (before[Access.ALL], first_logits(Access.ALL))] == [5, 9]


@EITHER
def test_a_place_and_its_confidence_do_not_depend_on_what_the_head_drew_there(rig, mixes):
    found = []
    for drawn in (OURS[0], 9):
        for text in (KNOWN, [4, 5, 1]):
            rig.add("a", text, Access.NONE, temperature=1.0)
            head = StandInHead.on(rig, num_tokens=1, mixes=mixes, samples=True)
            head.step({"a": [4]}, saying(THEIRS), draw=lambda logits, place, drawn=drawn: drawn)
            found.append((head.edits.words[0, 0].item(), head.out.confidences[0, 0].item()))
            rig.finish("a")
    assert found[:2] == found[2:]
    assert found[0] != found[1]


def test_the_service_hears_nothing_of_a_heads_draws(rig):
    rig.add("a", KNOWN, temperature=1.0)
    StandInHead.on(rig, samples=True).step({"a": [4]}, saying(THEIRS))
    final_drafts = rig.mailbox.read_final_drafts(rig.mailbox.launched, [0])
    rig.step({"a": [1]})
    assert (final_drafts.drafts, rig.mailbox.counters()["compared_drafts"]) == ([b""], 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_where_seeds_are_hidden_a_request_that_samples_keeps_the_heads_draft(rig, temperature):
    rig.add("a", KNOWN)
    head = StandInHead.on(rig, shows_seeds=False)
    head.temperatures[:] = temperature
    assert head.step({"a": [4]}, saying(THEIRS))["a"] == ([9, 9, 0, 0] if temperature else OURS)


def test_watermarked_samples_keep_the_heads_draft():
    requests = {"watermarked": {}, "plain": {"watermarking": False}, "greedy": {"temperature": 0}}
    with Worker(f"tcp://127.0.0.1:{free_port()}", beside_head=True, watermarks=True) as worker:
        step = worker.steps.current
        head = StandInHead(step.device, step.histories, worker.slots, watermarks=True)
        for name, fields in requests.items():
            worker.add(name, KNOWN, **{"temperature": 1, **fields})
        drafts = head.step({name: [4] for name in requests}, saying(THEIRS))
    assert list(drafts.values()) == [[9, 9, 0, 0], OURS, OURS]


@pytest.mark.parametrize("rows", [None, [1, 0, 2], [-1, 0, 1]])
@pytest.mark.parametrize("width", [2, 4])
def test_the_sampler_gets_the_heads_row_for_its_token_and_a_certain_one_for_ours(rig, rows, width):
    rig.add("a", [*[*range(19, 36)] * 9, 99]), rig.add("greedy", KNOWN)
    head = StandInHead.on(rig, num_tokens=width, mixes=False)
    where = rig.drafts.ids.device
    logits = torch.rand(3, 4, 9000, device=where)
    head.predictions = torch.zeros(3, 4, device=where)
    own = logits if width == 4 else torch.rand(3, width, 9000, device=where)
    candidates = torch.ones(3, 4, 2, dtype=torch.int64, device=where) if width == 4 else None
    head.sampled = Sampled(logits, own, rows and torch.tensor(rows, device=where), candidates)
    head.temperatures[0] = 1
    expected = logits.clone()

    def logits_after(tag, before):
        return saying([20, 21, 22, 23])(tag, before)

    draft = head.step({"a": [19], "greedy": [4]}, logits_after)["a"]
    is_ours = (head.edits.words[0] >= 0).tolist()
    assert (draft, is_ours[0], is_ours[3]) == ([20, 21, 22, 23], False, True)
    assert (head.predictions[0] > 0).tolist() == is_ours
    for place in range(4 * ((row := rows[0] if rows else 0) >= 0)):
        certain = torch.nn.functional.one_hot(torch.tensor(draft[place]), 9000).log()
        expected[row, place] = certain if is_ours[place] else own[row, place]
        if candidates is not None:  # so that DFlash2 clears them
            assert candidates[row, place, 0] == (draft[place] if is_ours[place] else 1)
    assert torch.equal(logits, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_numbers_spoil_no_later_step(rig, value):
    rig.add("a", KNOWN[:-1])
    head = StandInHead.on(rig)
    head.step({"a": KNOWN[-1:]}, lambda *_: torch.full((VOCAB_SIZE,), value))
    assert head.step({"a": [4]}, saying(THEIRS))["a"] == OURS
    assert fitted(head).tolist() == pytest.approx(mixer.HEAD_WEIGHTS)


def test_after_a_fault_or_in_padding_the_heads_graphs_mix_nothing(rig):
    rig.add("a", KNOWN)
    head = StandInHead.on(rig)
    head.step({"a": [4]}, saying(THEIRS))

    def choice(slot):
        logits = saying(THEIRS)("a", [])[None].to(head.own.ids.device)
        given = head.own.ids.new_tensor
        head.beside.mix(logits, given([slot]), head.own.ids, head.temperatures, given(0))
        return logits.argmax()

    assert (choice(0), choice(-1)) == (OURS[0], 9)
    head.beside.skip()
    assert choice(0) == 9


def test_a_steps_launches_and_a_wait_that_ends_by_itself(rig, monkeypatch):
    rig.add("a", [1])
    head = StandInHead.on(rig)
    launched = []
    launch = Launcher.__call__

    def counted(self, *arguments):
        launched.append(self._kernel.__name__.removesuffix("_kernel"))
        launch(self, *arguments)

    monkeypatch.setattr(Launcher, "__call__", counted)
    rig.mailbox.post_wait_rule(rig.mailbox.launched + 1, WaitRule(1, 0.002))
    assert head.step({"a": [2]}, saying([3, 4]))["a"] == [3, 4, 0, 0]
    assert " ".join(launched) == "enter exchange exchange learn sum mix sum mix finish apply"
    assert rig.mailbox.read_step(rig.mailbox.launched).limit_s == 0.002


@EITHER
@pytest.mark.parametrize(("chance", "draft"), [(250, OURS), (10, [9, 3, 0, 0])])
def test_a_services_guess_is_a_candidate_while_the_draft_follows_it(rig, mixes, chance, draft):
    rig.add("a", [1])
    table = guesses.join([(pack(OURS), bytes([chance, 255, 255, 255]))])
    give(rig, "a", (0, 2, *table), Rules(32, 0))
    assert StandInHead.on(rig, mixes=mixes).step({"a": [2]}, saying([9, 3]))["a"] == draft


def test_a_models_guess_arrives_in_a_wait_and_the_head_is_judged_alone(toy_service):
    service = toy_service()
    with Worker(service.endpoint, beside_head=True, timeout_ms=5000, min_confidence=0) as worker:
        head = head_of(worker)
        mailbox = worker.steps.current.device.mailbox
        worker.add("b", list(range(10, 40)))
        head.step({"b": [41]}, saying(THEIRS))
        for token in range(900, 903):
            wait_rule = lambda: mailbox._control[WAIT_RULE] >> STAMP_SHIFT  # noqa: E731
            assert eventually(lambda: wait_rule() == stamp(mailbox.launched + 1))  # noqa: B023
            said = [*toy.continuation(worker.histories["b"], 4), token]
            draft = head.step({"b": said}, saying(THEIRS, 0.1))["b"]
            assert draft == toy.continuation(worker.histories["b"], 4)
        worker.finish("b")
        assert eventually(
            lambda: service.metric("starsd:engine_compared_accepted_tokens_total") >= 8
        )
        assert service.metric("starsd:engine_alone_drafts_total") > 0
        assert service.metric("starsd:engine_alone_accepted_tokens_total") == 0


def test_another_engines_answer_overrules_the_head(memory_service):
    service = memory_service()
    text = list(range(100, 130))
    with connect(service.endpoint, scope="team", required=True) as other:
        answer(other, text)
    with Worker(service.endpoint, beside_head=True, scope="team") as worker:
        worker.add("b", text[:20])
        assert eventually(lambda: worker.steps.current.device.mailbox.fed & 255 == len(text))
        assert head_of(worker).step({"b": text[20:21]}, saying(THEIRS, 0.3))["b"] == text[21:25]


@EITHER
def test_a_prediction_overrules_the_head_and_goes_on(rig, mixes):
    rig.add("a", [1], prediction=pack([4, *OURS]))
    assert StandInHead.on(rig, mixes=mixes).step({"a": [4]}, saying(THEIRS))["a"] == OURS
    assert ORIGINS[rig.mailbox.read_final_drafts(rig.mailbox.launched, [0]).origins[0]] == "engine"
