"""The host's time in the mailbox's `propose`, through the real speculator. No kernel runs.

Triton compiles and dispatches as for an sm_90 GPU. The driver's own part of a launch is left out.
"""

import os
import statistics
import time
from unittest import mock

from benchmarks.support.common import arguments, save, show
from starsd_vllm.client.pacing import NO_WAIT, WaitRule
from starsd_vllm.mailbox import self_check
from tests.support import absent_gpu
from tests.support.fake_clock import make_speculator
from tests.support.slots import Slots, new_request

SIZES = (1, 256)
ROUNDS = 15
CALLS = 500


def measure(drafter, steps):
    """Median microseconds by batch size, with the sizes taking turns."""
    times = {size: [] for size in steps}
    for _ in range(ROUNDS):
        for size, (batch, num_sampled) in steps.items():
            started = time.perf_counter()
            for _ in range(CALLS):
                drafter.propose(batch, None, None, None, None, num_sampled)
            times[size].append(1e6 * (time.perf_counter() - started) / CALLS)
    return {f"{size} requests": statistics.median(each) for size, each in times.items()}


def fail(error):
    raise error


def main():
    args = arguments(__doc__).parse_args()
    results = {}
    if os.environ.get("TRITON_INTERPRET"):
        raise SystemExit("Unset TRITON_INTERPRET.")
    absent_gpu.pretend(90, checks_widths=False)
    with mock.patch.object(self_check, "check"):
        drafter = make_speculator(slots := Slots(max(SIZES), 128), overlap=True, scope="bench")
    step = drafter.starsd._steps.current
    step.courier.stop()  # it would change the terms
    drafter.starsd._faults.report = fail  # so that a failure is not timed as a success
    for tag in map(str, range(max(SIZES))):
        drafter.add_request(slots.add(tag, [1, 2]), new_request([1, 2]))
    steps = {size: slots.commit({str(tag): [3] for tag in range(size)}) for size in SIZES}
    for kind, wait_rule in (("a step", NO_WAIT), ("a step that may wait", WaitRule(1, 0.001))):
        step.device.mailbox.post_wait_rule(0, wait_rule)
        results[kind] = measure(drafter, steps)
    drafter.shutdown()
    for label, figures in results.items():
        show(f"{label}, in microseconds", figures)
    save(args, "mailbox_step", results)


if __name__ == "__main__":
    main()
