"""Lets a draft model draft for an engine that has another tokenizer.

    translator.py  `TreeTranslator`, which the service calls. Its docstring explains the method.
    encoder.py     turns one vocabulary's tokens into bytes, and bytes into its tokens
    pair.py        the two encoders of an engine and a draft model, with their scratch space
    inbound.py     from the target's tokens to the model's: histories, new tokens and drafts
    outbound.py    from the model's tokens to the target's: guesses, and the keys of shared noise
    answers.py     the n-gram index of a scope's shared answers, in the model's tokens

The loops in all but `translator.py` are compiled by numba. Throughout, "the model" is the draft
model, and "the target" is the engine's model.
"""
