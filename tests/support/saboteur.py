"""A vLLM worker extension. While the file $SABOTAGE exists, our client raises now and then."""

import itertools
import os

from starsd_vllm.client.stepper import Stepper

_step, _calls = Stepper.step, itertools.count()


def _failing_step(self, *args):
    if os.path.exists(os.environ["SABOTAGE"]) and next(_calls) % 3 == 0:
        raise ZeroDivisionError("sabotage")
    return _step(self, *args)


Stepper.step = _failing_step


class Extension:
    """vLLM imports this module in each worker to find this class."""
