"""Triton's real compiler and dispatch, for a GPU that is not there. Launches do nothing.

As a program, it runs steps of many shapes, and prints each kernel that that compiles.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from starsd_vllm.client.pacing import Terms
from starsd_vllm.drafting.launcher import Launcher
from tests.mailbox.rig import Rig, StandInHead


def pretend(arch, on_load=lambda name: None, shared_bytes=48 << 10, checks_widths=True):
    def load_binary(name, binary, num_shared, device):
        assert binary.startswith(b"\x7fELF")
        on_load(name)
        return object(), object(), 0, 0, 1024

    def make_launcher(source, metadata):
        def launch(x, y, z, stream, function, packed, more, on_enter, on_exit, *arguments):
            for (name, kind), value in zip(source.signature.items(), arguments, strict=True):
                if kind in ("i32", "i64"):  # the real launcher would cut it short
                    limit = 1 << int(kind[1:]) - 1
                    assert -limit <= value < limit, f"{source.name}: {name}={value} is no {kind}"

        return launch if checks_widths else lambda *arguments: None

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        launcher_cls=make_launcher,
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": shared_bytes},
        ),
    )
    triton.runtime.driver.set_active(driver)


if __name__ == "__main__":
    pretend(int(sys.argv[1]), print)
    direct = Launcher.__call__

    def through_dispatch_too(self, num_programs, dtypes, *arguments):
        direct(self, num_programs, dtypes, *arguments)
        self._kernel[(num_programs,)](*arguments, num_warps=self._num_warps)

    # If Triton would choose another form of a kernel than the one that we keep, it compiles that.
    Launcher.__call__ = through_dispatch_too
    large = {"k": 5, "max_len": 1 << 20, "scope": "a", "memory_tokens": 4 << 20}
    for options in (large, large | {"has_courier": False}, {"k": 1, "ngram": False}):
        with Rig(num_slots=17, **options) as rig:
            rig.mailbox.post_terms(1, Terms(1, 1))
            for count in range(1, 18):
                rig.add(count, [1] * count)
                rig.step({tag: [2] for tag in rig.requests}, k=count % (rig.k + 1))
            for tag in list(rig.requests):
                rig.finish(tag)

    optional = {name: torch.zeros(17, 1) for name in ("confidences", "predictions")}
    optional["logits"] = torch.zeros(17, 1, 5000, dtype=torch.bfloat16)
    optional["logit_rows"] = torch.zeros(17, dtype=torch.int32)
    optional["candidates"] = torch.zeros(17, 1, 8, dtype=torch.int64)
    for tensors in ({}, optional):
        with Rig(num_slots=17, k=1, ngram=False) as rig:
            head = StandInHead(rig.device, rig.histories, rig.slots, **tensors)
            for count in range(1, 18):
                rig.add(count, [1] * count)
                head.step({tag: [2] for tag in rig.requests}, [[3]] * count, has_run=count % 2)
    rows = torch.arange(16)
    head.chooser.sketches.note(optional["logits"][:16, 0], rows, rows[0], head.temperatures)
