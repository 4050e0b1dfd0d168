"""Prompts of mixed lengths, in SmolLM2's chat format."""

_REPORT = " ".join(
    f"In week {week}, the bakery sold {40 + week * 7} loaves." for week in range(1, 19)
)
QUESTIONS = [
    "What is photosynthesis?",
    "Write a Python function that returns the largest number in a list, and explain it.",
    "A friend is visiting Rome for two days in spring, likes old buildings and dislikes crowds. "
    "What should they see first, and why?",
    f"{_REPORT} How are the bakery's sales going, and what should it do next?",
]
PROMPTS = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in QUESTIONS]
