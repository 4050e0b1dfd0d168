"""Predicts what a model costs on a GPU, from its config.json. docs/costs.md gives the errors.

`shapes.py` reads the config into the parts that the model is made of. `gpus.py` has each GPU's
measured rates. `passes.py` joins the two into the `Cost` of a whole step.
"""
