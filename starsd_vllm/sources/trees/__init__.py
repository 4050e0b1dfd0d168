"""Drafts a tree of guesses for each session: what the draft model and the EAGLE head share.

`source.py` is its face. The other files are compiled, and work on the arrays of `state.py`.
"""
