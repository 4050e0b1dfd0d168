"""The choice between our draft and a head's, with the real kernels and a stand-in for the head."""

import random

import numpy as np
import pytest
import torch

from benchmarks.choice_model import ChoiceModel, num_common
from harness.launch import free_port
from starsd_vllm.client.access import Access
from starsd_vllm.client.choice import Rules
from starsd_vllm.client.comparison import head_code
from starsd_vllm.client.pacing import Terms
from starsd_vllm.client.session import SOURCES
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox.layout import (
    POSITION_MASK,
    POSITION_SHIFT,
    STAMP_SHIFT,
    TERMS,
    stamp,
)
from starsd_vllm.mailbox.sketch import Sketches
from starsd_vllm.protocol import guesses
from starsd_vllm.protocol.tokens import pack
from tests.mailbox.rig import Rig, StandInHead
from tests.mailbox.test_kernels import give
from tests.support import toy
from tests.support.driver import answer, connect
from tests.support.slots import Worker
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
OURS, THEIRS = [5, 6, 7, 8], [5, 9, 9, 9]
# The head's likely tokens at each place.
SURE, UNSURE = [{9: 0.99}] * 4, [dict.fromkeys(range(4, 10), 0.1)] * 4


@pytest.fixture
def rig():
    with Rig(ngram=False, max_len=1024, ring_len=1024) as rig:
        rig.add("a", [1])
        yield rig


def head_of(rig, acceptance=0.7, **described):
    head = StandInHead(rig.device, rig.histories, rig.slots, **described)
    head.chooser.acceptance.fill_(acceptance)
    return head


def step(rig, head, said=(2,), ours=OURS, chances=(200,) * 4, theirs=THEIRS, probs=UNSURE, **more):
    """The service's guess arrives while the head runs."""

    def guess():
        table = guesses.join([(pack(ours), bytes(chances))])
        give(rig, "a", (0, len(rig.slots.histories["a"]), *table), Rules(32, 0))

    return head.step({"a": list(said)}, [theirs], probs, guess, **more)["a"]


def verified(draft, text):
    return text[: num_common(draft, text[:-1]) + 1]


@pytest.mark.parametrize("has_run", [True, False])
def test_the_kernels_choose_and_learn_as_their_model_does(rig, has_run):
    rng, head, model, said, outcomes = random.Random(0), head_of(rig, 0), ChoiceModel(), [2], set()
    for _ in range(30):
        text = rng.choices(range(3, 9), k=5)
        ours, theirs = ([t if rng.random() < 0.7 else 9 for t in text[:4]] for _ in range(2))
        ours = ours[: rng.choice([1, 3, 4, 4])]
        chances = rng.choices([1, 100, 200, 240, 250, 255], k=len(ours))
        probs = [{token: rng.uniform(0.001, 0.1) for token in range(3, 7)} for _ in theirs]
        probs = [each | {top: rng.uniform(0.1, 1)} for each, top in zip(probs, theirs, strict=True)]
        probs = probs if rng.random() < 0.8 else None
        head.temperatures[:] = unseen = rng.random() < 0.4
        model.learn("a", said, 1)
        model.number = rig.mailbox.launched + 1
        expected = model.choose("a", ours, chances, theirs, probs, unseen or not has_run, has_run)
        found = step(rig, head, said, ours, chances, theirs, probs, has_run=has_run)
        assert found == [*expected, 0, 0, 0][:4]
        said = verified(found, text)
        outcomes.add((unseen, expected is ours))
    assert len(outcomes) == 4
    np.testing.assert_allclose(head.chooser.weights.cpu(), model.weights, atol=1e-4)


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize(("truth", "chance"), [(OURS, 190), (THEIRS, 230)])
def test_the_choice_turns_to_whichever_is_right_though_its_chances_say_otherwise(
    rig, truth, chance, has_run
):
    head, drafts, said = head_of(rig), [], [2]
    for _ in range(12):
        drafts.append(step(rig, head, said, chances=[chance] * 4, probs=None, has_run=has_run))
        said = verified(drafts[-1], [*truth, 2])
    assert drafts[0] != truth
    assert truth in drafts[-2:]  # one may be a trial of the head


@pytest.mark.parametrize(("acceptance", "draft"), [(0.0, OURS), (0.7, THEIRS)])
def test_only_a_head_whose_drafts_pass_can_overrule_a_likely_draft(rig, acceptance, draft):
    assert step(rig, head_of(rig, acceptance), probs=SURE) == draft


@pytest.mark.parametrize(("probs", "source"), [(UNSURE, "model"), (SURE, "head")])
def test_the_courier_is_told_whose_draft_won_and_what_the_head_said(rig, probs, source):
    step(rig, head_of(rig), probs=probs)
    picks = rig.mailbox.read_second_picks(rig.mailbox.launched, [0])
    assert SOURCES[picks.sources[0]] == source
    assert picks.head_drafts.tolist() == [list(map(head_code, THEIRS))]


def test_above_temperature_0_only_the_heads_first_distribution_counts(rig):
    rng, head = random.Random(0), head_of(rig, samples=True)
    head.temperatures[:] = 0.7
    for first, swaps in ((UNSURE, True), (SURE, False)):
        for theirs in (OURS, THEIRS, [9, 6, 7, 8], [5, 6, 7, 9]):
            step(rig, head, theirs=theirs, probs=[first[0], *rng.choices(SURE + UNSURE, k=3)])
            assert (head.swaps.words[0] >= 0).tolist() == [swaps] * 4
            # Nor does the service hear of the head's samples.
            told = rig.mailbox.read_second_picks(rig.mailbox.launched, [0]).drafts
            assert told == [pack(OURS) * swaps]
            head.chooser.reset()
            head.chooser.acceptance.fill_(0.7)


@pytest.mark.parametrize(
    ("access", "shows_seeds", "temperature", "swaps"),
    [
        (Access.ALL, True, 1, True),
        (Access.NONE, True, 1, False),
        (Access.ALL, False, 1, False),
        (Access.NONE, False, 0, True),
    ],
)
def test_a_request_that_may_be_seeded_keeps_the_heads_draft(
    access, shows_seeds, temperature, swaps
):
    with Rig() as rig:
        rig.add("a", [1, 2, 3, 4, *OURS, 1, 2, 3], access)
        head = head_of(rig, shows_seeds=shows_seeds)
        head.temperatures[:] = temperature
        assert head.step({"a": [4]}, [THEIRS], UNSURE)["a"] == (OURS if swaps else THEIRS)


def test_seeded_and_watermarked_samples_keep_the_heads_draft():
    requests = {"watermarked": {}, "seeded": {"watermarking": False, "seed": 1}}
    requests |= {"plain": {"watermarking": False}, "greedy": {"temperature": 0}}
    with Worker(f"tcp://127.0.0.1:{free_port()}", beside_head=True, watermarks=True) as worker:
        mailbox_step = worker.steps.current
        head = StandInHead(mailbox_step.device, mailbox_step.histories, worker.slots)
        for slot, (name, fields) in enumerate(requests.items()):
            worker.add(name, [1, 2, 3, 4, *OURS, 1, 2, 3], **{"temperature": 1, **fields})
            head.temperatures[slot] = fields.get("temperature", 1)
        drafts = head.step({name: [4] for name in requests}, [THEIRS] * 4, UNSURE)
    assert list(drafts.values()) == [THEIRS, THEIRS, OURS, OURS]


@pytest.mark.parametrize("logit_rows", [None, [1, 0, 2], [-1, 0, 1]])
def test_a_swapped_row_is_one_hot_and_no_other_changes(rig, logit_rows):
    where = rig.drafts.ids.device
    tensors = {name: torch.zeros(3, 4, device=where) for name in ("confidences", "predictions")}
    tensors["logits"] = torch.rand(3, 4, 5000, device=where)
    tensors["candidates"] = torch.ones(3, 4, 2, dtype=torch.int64, device=where)
    expected = {name: each.clone() for name, each in tensors.items()}
    head = head_of(rig, logit_rows=logit_rows and torch.tensor(logit_rows, device=where), **tensors)

    draft = step(rig, head, ours=OURS[:3], chances=[255, 255, 51])
    assert draft == [5, 6, 7, 0]
    expected["confidences"][0] = expected["predictions"][0] = torch.tensor([1, 1, 0.2, 0])
    if (row := logit_rows[0] if logit_rows else 0) >= 0:
        expected["logits"][row] = torch.nn.functional.one_hot(torch.tensor(draft), 5000).log()
        expected["candidates"][row, :, 0] = torch.tensor(draft)  # so that DFlash2 clears them
    torch.testing.assert_close(tensors, expected)


@pytest.mark.parametrize("places", [1, [1, 0, 0]])
def test_a_sketch_has_the_likeliest_token_of_each_class(rig, places):
    where = rig.drafts.ids.device
    logits = 3 * torch.randn(3, 70 * 128, generator=torch.Generator().manual_seed(0)).to(where)
    logits[:, :500] = -torch.inf  # as outside a head's reduced vocabulary
    slots, temperatures = (torch.tensor(each, device=where) for each in ([2, -1, 0], [0, 1, 0.5]))
    sketches, places = Sketches(3, 2, where), torch.tensor(places, device=where)
    sketches.note(logits, slots, places, temperatures)
    for row, temperature in ((0, 0.5), (2, 1)):
        best, rows = (logits[row] / temperature).log_softmax(0).view(-1, 128).max(0)
        at = slots[row], places.expand(3)[row]
        torch.testing.assert_close(sketches.log_probs[at], best, atol=1e-4, rtol=0)
        assert (sketches.ids[at] // 128).tolist() == rows.tolist()
    assert sketches.log_probs.isfinite().any(2).sum() == 2


def test_a_head_whose_logits_are_not_numbers_spoils_no_later_choice(rig):
    head = head_of(rig)
    step(rig, head, probs=[{9: float("nan")}] * 4)
    assert step(rig, head, said=[*OURS, 2]) == OURS
    assert head.chooser.weights.isfinite().all()


def test_a_step_launches_four_kernels_and_a_wait_ends_by_itself(rig, monkeypatch):
    head, launched, launch = head_of(rig), [], Launcher.__call__

    def counted(self, *arguments):
        launched.append(self._kernel.__name__)
        launch(self, *arguments)

    monkeypatch.setattr(Launcher, "__call__", counted)
    rig.mailbox.post_terms(rig.mailbox.launched + 1, Terms(1, 0.002))
    assert head.step({"a": [2]}, [THEIRS])["a"] == THEIRS
    assert launched == ["enter_kernel", "exchange_kernel", "choose_kernel", "swap_kernel"]
    assert rig.mailbox.read_step(rig.mailbox.launched).limit_s == 0.002


@pytest.mark.parametrize("timeout_ms", ["auto", 5000])
def test_a_models_guess_arrives_while_the_head_runs_or_in_a_wait(toy_service, timeout_ms):
    service, options = toy_service(), {"timeout_ms": timeout_ms, "min_confidence": 0}
    with Worker(service.endpoint, beside_head=True, **options) as worker:
        mailbox_step, said = worker.steps.current, [5]
        head = StandInHead(mailbox_step.device, mailbox_step.histories, worker.slots)
        worker.add("b", list(range(3, 30)))
        head.step({"b": said}, [THEIRS], SURE)
        (control, tables, *_), mailbox = (
            mailbox_step.device.pick_tensors,
            mailbox_step.device.mailbox,
        )

        def runs():
            """Until the table starts at this step's history, so it is no look-ahead's."""
            start = len(worker.histories["b"])
            has_come = lambda: tables[0, 0, 0] >> POSITION_SHIFT & POSITION_MASK == start  # noqa: E731
            assert timeout_ms != "auto" or eventually(has_come)

        for token in range(900, 903):
            assert eventually(lambda: control[TERMS] >> STAMP_SHIFT == stamp(mailbox.launched + 1))
            said = [*toy.continuation(worker.histories["b"], 4), token]
            draft = head.step({"b": said}, [THEIRS], UNSURE, runs)["b"]
            assert draft == toy.continuation(worker.histories["b"], 4)
        worker.finish("b")
        assert eventually(
            lambda: service.metric("starsd:engine_compared_accepted_tokens_total") >= 8
        )
        assert service.metric("starsd:engine_alone_drafts_total") > 0
        assert service.metric("starsd:engine_alone_accepted_tokens_total") == 0


def test_another_engines_answer_overrules_the_head(memory_service):
    service, text = memory_service(), list(range(100, 130))
    with connect(service.endpoint, scope="team", required=True) as other:
        answer(other, text)
    with Worker(service.endpoint, beside_head=True, scope="team") as worker:
        mailbox_step = worker.steps.current
        head = StandInHead(mailbox_step.device, mailbox_step.histories, worker.slots)
        worker.add("b", text[:20])
        assert eventually(lambda: mailbox_step.device.mailbox.fed & 255 == len(text))
        assert head.step({"b": text[20:21]}, [THEIRS], UNSURE)["b"] == text[21:25]
