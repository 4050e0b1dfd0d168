"""Measures the host's time in the mailbox step's `propose`, called through the real speculator.

The GPU is mocked: Triton compiles and dispatches kernels as for an sm_90 GPU, but no kernel runs.
So the figures leave out the kernels' time and the driver's part of a launch. They are median
microseconds, for 1 and 256 requests.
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


def measure(speculator, steps):
    """Return the median microseconds of a call for each batch size. The sizes take turns."""
    times = {size: [] for size in steps}
    for _ in range(ROUNDS):
        for size, (batch, num_sampled) in steps.items():
            started = time.perf_counter()
            for _ in range(CALLS):
                speculator.propose(batch, None, None, None, None, num_sampled)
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
    slots = Slots(max(SIZES), 128)
    with mock.patch.object(self_check, "check"):
        speculator = make_speculator(slots, overlap=True, scope="bench")
    step = speculator.starsd._steps.current
    step.courier.stop()  # A running courier would change the wait rule.
    speculator.starsd._faults.report = fail  # A failure must not be timed as a success.
    for tag in map(str, range(max(SIZES))):
        speculator.add_request(slots.add(tag, [1, 2]), new_request([1, 2]))
    steps = {size: slots.commit({str(tag): [3] for tag in range(size)}) for size in SIZES}
    for kind, wait_rule in (("a step", NO_WAIT), ("a step that may wait", WaitRule(1, 0.001))):
        step.device.mailbox.post_wait_rule(0, wait_rule)
        results[kind] = measure(speculator, steps)
    speculator.shutdown()
    for label, figures in results.items():
        show(f"{label}, in microseconds", figures)
    save(args, "mailbox_step", results)


if __name__ == "__main__":
    main()
