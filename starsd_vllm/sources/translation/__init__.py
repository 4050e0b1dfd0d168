"""Lets a draft model draft for an engine that has another tokenizer.

`translator.py` is its face, and says how it works. The other files are compiled.
"""
