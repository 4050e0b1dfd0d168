"""Tests sampled tokens against the exact distribution that `transformers` gives."""

import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

TOP_P, NUM_SAMPLES = 0.9, 400


@torch.no_grad()
def next_token_probs(model, texts):
    tokens = torch.tensor(texts)
    return TopPLogitsWarper(TOP_P)(tokens, model(tokens).logits[:, -1]).softmax(-1)


def fit(folder, prompt, samples):
    """The p-value of a chi-squared test on the rank of each sample's second token."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    probs = next_token_probs(model, [prompt + sample[:1] for sample in samples])
    probs, ids = probs.sort(descending=True)
    ranks = (ids == torch.tensor([sample[1:2] for sample in samples])).int().argmax(1)
    assert probs.gather(1, ranks[:, None]).all(), "a token from beyond top-p was sampled"
    bins = torch.arange(probs.shape[1]).clamp(max=4)
    expected = torch.zeros(5).index_add(0, bins, probs.sum(0))
    statistic = ((bins[ranks].bincount(minlength=5) - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor(2.0), statistic / 2).item()  # 4 degrees of freedom
