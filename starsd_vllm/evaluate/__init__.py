"""Finds out from a log of requests whether speculation would pay, and which set-up pays best.

No target runs here. A log says what the target wrote, so a draft counts as accepted as far as it
equals the logged answer. Each way of drafting is a *contender*: one of our set-ups, or a rival such
as vLLM's `suffix`. docs/does-it-pay.md describes the method for users.

`starsd eval` takes these steps from a log to a verdict. `evaluation.py` drives steps 2 to 5.

1. Read. `logs/` turns records of many formats into conversations in the target's tokens.
   `conversation.py` defines those, and stores each model's in a temporary file.
2. Replay. `replay.py` runs the answers past each contender once, and records which tokens it
   drafted right. Its steps at any k follow from that recording. `contenders.py` has our drafter
   and the draft models, and `suffix.py` has vLLM's `suffix`. `routing.py` spreads the conversations
   over the engines.
3. Cost a step. `engine_model.py` describes one engine at one load. `costs.py` builds that
   description from stated times, from a running engine's counters (`metrics.py`), or from a GPU's
   name and the model's config.json (`hardware/`).
4. Turn steps into time. `speed.py` finds each contender's time at its best k. `head.py` does so
   for our drafter beside a head or a draft model that runs in the engine.
5. Allow for late drafts. A shared draft model's drafts do not all come in time. `shared_model.py`
   measures how many do in `simulator/`, and chooses the number of replicas. Where only the model's
   acceptance rate is known, `synthetic.py` invents the text for that simulation.
6. Judge. `verdict.py` compares the contenders and words the advice. `results.py` gives the figures
   as JSON, and `report.py` as tables and HTML.

Other commands use the same parts. `starsd bench` (`bench/`) replays a log against a running
service, and `starsd plan` (`plan.py`) judges fleets without a log. `options.py` has the flags of
all three. `seeding.py` fills a scope from a log, for `starsd control load` and
`starsd eval --state-dir`.

The published figures come from this code. Its random draws have fixed seeds, so a change to their
order changes those figures.
"""
