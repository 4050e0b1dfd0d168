"""Runs a command, and prints the peak memory of all its processes together.

    python -m benchmarks.peak_memory make demo

The processes' proportional set sizes, which count a shared page once, are sampled every two
seconds.
"""

import contextlib
import sys

import psutil


def main():
    command = psutil.Popen(sys.argv[1:])
    peak = 0
    while True:
        total = 0
        for process in [command, *command.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        peak = max(peak, total)
        with contextlib.suppress(psutil.TimeoutExpired):
            status = command.wait(2)
            print(f"Peak memory: {peak / 1e9:.1f} GB")
            return status


if __name__ == "__main__":
    sys.exit(main())
