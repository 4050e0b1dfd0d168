"""A vLLM worker extension. While the file $SABOTAGE exists, our step raises now and then.

With $PEEK, the choice beside a head takes our draft whenever the head has sampled another.
With $DEAF, the mailbox's start-up check fails.
"""

import itertools
import os

from starsd_vllm.client.stepper import Stepper
from starsd_vllm.drafting.device import DeviceDrafter
from starsd_vllm.mailbox import self_check
from starsd_vllm.mailbox.chooser import Chooser

# Every third call fails, but for the first four, which a start-up check may make.
_fails = itertools.chain([False] * 4, itertools.cycle([True, False, False]))


def _failing(method):
    def call(*args):
        if os.path.exists(os.environ.get("SABOTAGE", "")) and next(_fails):
            raise ZeroDivisionError("sabotage")
        return method(*args)

    return call


Stepper.step, DeviceDrafter.enter = _failing(Stepper.step), _failing(DeviceDrafter.enter)


def _peeking(self, temperatures, drafts):
    self.weights[0, 0] = 20
    _choose(self, 0 * temperatures, drafts)


if "PEEK" in os.environ:
    _choose, Chooser.choose = Chooser.choose, _peeking
if "DEAF" in os.environ:
    self_check._answer, self_check.ANSWERED_WAIT_S = lambda *args: False, 0.01


class Extension:
    """vLLM imports this module in each worker to find this class."""
