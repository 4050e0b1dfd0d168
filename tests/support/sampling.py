"""Tests sampled tokens against the exact distribution that `transformers` gives."""

import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

TOP_P = 0.9
NUM_SAMPLES = 400


@torch.no_grad()
def next_token_probs(model, texts, temperature=1):
    tokens = torch.tensor(texts)
    return TopPLogitsWarper(TOP_P)(tokens, model(tokens).logits[:, -1] / temperature).softmax(-1)


def fit(folder, prompt, samples, temperature=1):
    """The least p-value of the places after the first, which are those that a draft can decide."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    places = range(1, len(samples[0]))
    return min(_fit_at(place, model, prompt, samples, temperature) for place in places)


def _fit_at(place, model, prompt, samples, temperature):
    """A chi-squared test on the rank of each sample's token at this place."""
    probs = next_token_probs(model, [prompt + sample[:place] for sample in samples], temperature)
    probs, ids = probs.sort(descending=True)
    ranks = (ids == torch.tensor([[sample[place]] for sample in samples])).int().argmax(1)
    assert probs.gather(1, ranks[:, None]).all(), "a token from beyond top-p was sampled"
    bins = torch.arange(probs.shape[1]).clamp(max=4)
    expected = torch.zeros(5).index_add(0, bins, probs.sum(0))
    statistic = ((bins[ranks].bincount(minlength=5) - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor(2.0), statistic / 2).item()  # 4 degrees of freedom
