"""A vLLM worker extension. While the file $SABOTAGE exists, our step raises now and then.

With $UNTOLD, the sampler is not told that our tokens past a head's were certain.
With $DEAF, the mailbox's start-up check fails.
With $UNMOVED, vLLM's own verifier stays in its place, though nothing raises.
"""

import itertools
import os

from starsd_vllm.client.stepper import Stepper
from starsd_vllm.drafting.device import DeviceDrafter
from starsd_vllm.engine import wrappers
from starsd_vllm.mailbox import self_check
from starsd_vllm.mailbox.edits import Edits

# Every third call fails, but for the first five, which a start-up check may make.
_fails = itertools.chain([False] * 5, itertools.cycle([True, False, False]))


def _failing(method):
    def call(*args):
        if os.path.exists(os.environ.get("SABOTAGE", "")) and next(_fails):
            raise ZeroDivisionError("sabotage")
        return method(*args)

    return call


Stepper.step = _failing(Stepper.step)
DeviceDrafter.enter = _failing(DeviceDrafter.enter)


if "UNTOLD" in os.environ:
    Edits.write_rows = lambda *args: None
if "DEAF" in os.environ:
    self_check._answer = lambda *args: False
    self_check.ANSWERED_WAIT_S = 0.01
if "UNMOVED" in os.environ:
    wrappers.replace_rejection_sample = lambda *args: None


class Extension:
    """vLLM imports this module in each worker to find this class."""
