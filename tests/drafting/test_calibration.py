"""Adaptive verification spends a step's budget by the drafter's confidences, so they must hold."""

import argparse
import inspect
import random
import statistics
import tarfile
from pydoc_data.topics import topics

import pytest

from benchmarks.confidences import errors_by_tenth, judged_tokens
from harness.launch import DRAFT_MODEL
from starsd_vllm import DraftClient
from starsd_vllm.evaluate.contenders import FleetDrafter
from starsd_vllm.evaluate.conversation import ObjectFile, Spool, Trace, conversation_of
from starsd_vllm.evaluate.logs.rendering import Renderer
from starsd_vllm.evaluate.replay import record
from starsd_vllm.evaluate.routing import ROUND_ROBIN
from tests.support import toy

# The mixer was fitted to neither kind of text.
TEXTS = {
    "code": inspect.getsource(argparse) + inspect.getsource(tarfile),
    "prose": "".join(dict.fromkeys(topics.values()))[:200_000],
}


def test_confidences_are_calibrated_where_the_target_strays_one_time_in_five():
    rng = random.Random(0)
    last = {tag: tag for tag in range(16)}
    drafts = {}
    verdicts = []
    with DraftClient(None, toy.VOCABULARY, scope="a") as client:
        for tag in last:
            client.open(tag, [tag])
        for step in range(250):
            for tag in last:
                last[tag] = (last[tag] + 1) % 50 if rng.random() < 0.8 else rng.randrange(50)
                if step > 150 and drafts[tag]:
                    verdicts.append((client.confidences(tag)[0], drafts[tag] == [last[tag]]))
            drafts = client.propose({tag: [token] for tag, token in last.items()}, k=1)
    confidences, passed = zip(*verdicts, strict=True)
    assert statistics.mean(confidences) == pytest.approx(statistics.mean(passed), abs=0.03)
    assert 0.75 < statistics.mean(ok for c, ok in verdicts if 0.75 < c < 0.85) < 0.85


@pytest.mark.parametrize("kind", TEXTS)
def test_on_real_text_each_tenth_of_the_scale_passes_as_often_as_it_says(kind):
    renderer = Renderer(DRAFT_MODEL, None)
    tokens = renderer.tokenizer.encode(TEXTS[kind])
    with ObjectFile.temporary() as objects:
        traffic = Spool(objects)
        for start in range(500, len(tokens) - 500, 500):
            trace = Trace(tokens[start - 500 : start], tokens[start : start + 500])
            traffic.append(conversation_of([trace]))
        engines = [FleetDrafter(renderer.vocabulary().size)]
        recording = record(traffic, engines, 4, ROUND_ROBIN, lambda part: None)
    errors = [each for each in errors_by_tenth(*judged_tokens(recording)) if each is not None]
    assert len(errors) >= 8
    assert max(map(abs, errors)) < 15
    assert statistics.mean(map(abs, errors)) < 6
