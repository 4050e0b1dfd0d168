"""Sources, which make the service's guesses. `interface.py` says what the service asks of one.

`model.py` drafts with a draft model, `learner.py` adds adapters to that under `--learn`, and
`eagle.py` drafts with an EAGLE head. All three schedule their passes with `trees/`.
"""
