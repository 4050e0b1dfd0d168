"""Shows that the statistical test of the engines' samples catches a biased sampler."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.tiny import prompt
from tests.support.sampling import NUM_SAMPLES, fit, next_token_probs


@pytest.mark.slow
@pytest.mark.parametrize("biased", [False, True])
def test_a_sampler_that_resamples_without_removing_the_draft_is_caught(models, biased):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(models / "target")
    text = prompt(6)
    first = next_token_probs(model, [text])[0].multinomial(NUM_SAMPLES, replacement=True)
    probs = next_token_probs(model, [[*text, token] for token in first.tolist()])
    chance, draft = probs.max(1)
    rest = probs if biased else probs.scatter(1, draft[:, None], 1e-30)
    second = torch.where(torch.rand(NUM_SAMPLES) < chance, draft, rest.multinomial(1)[:, 0])
    samples = torch.stack((first, second), 1).tolist()
    assert (fit(models / "target", text, samples) < 0.001) == biased


@pytest.mark.slow
@pytest.mark.parametrize("looks", [False, True])
def test_a_choice_that_looks_at_the_heads_sample_is_caught_at_a_later_position(models, looks):
    """The third token's draft is either a head's sample, or the target's likeliest token.

    The output is biased if the choice between the two `looks` at what the head has sampled.
    """
    torch.manual_seed(0)
    target, head = (AutoModelForCausalLM.from_pretrained(models / n) for n in ("target", "draft"))
    texts = torch.tensor([prompt(6)] * NUM_SAMPLES)
    for _ in range(2):
        texts = torch.cat((texts, next_token_probs(target, texts.tolist()).multinomial(1)), 1)
    samples = texts[:, 6:].tolist()
    rows = zip(*(next_token_probs(model, texts.tolist()) for model in (target, head)), strict=True)
    for sample, (p, q) in zip(samples, rows, strict=True):
        token = int(q.multinomial(1))
        # A fair choice goes by a second, independent sample.
        deciding_token = token if looks else int(q.multinomial(1))
        if deciding_token == p.argmax():  # Our token replaces the head's.
            token = int(p.argmax())
            q = torch.eye(len(q))[token]
        is_accepted = torch.rand(()) * q[token] < p[token]
        sample.append(token if is_accepted else int((p - q).clamp(0).multinomial(1)))
    assert fit(models / "target", prompt(6), [sample[:2] for sample in samples]) > 0.001
    assert (fit(models / "target", prompt(6), samples) < 0.001) == looks
