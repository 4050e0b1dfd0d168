"""A vLLM worker extension. While the file $SABOTAGE exists, our step raises now and then."""

import itertools
import os

from starsd_vllm.client.stepper import Stepper
from starsd_vllm.mailbox.device import DeviceFloor

_calls = itertools.count()


def _failing(method):
    def call(*args):
        if os.path.exists(os.environ["SABOTAGE"]) and next(_calls) % 3 == 0:
            raise ZeroDivisionError("sabotage")
        return method(*args)

    return call


Stepper.step, DeviceFloor.match = _failing(Stepper.step), _failing(DeviceFloor.match)


class Extension:
    """vLLM imports this module in each worker to find this class."""
