"""Triton's real compiler and dispatch, for a GPU that is not there. Launches do nothing.

As a program, it runs steps of many shapes, and prints each kernel that that compiles.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from starsd_vllm.client.pacing import WaitRule
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox.edits import Sampled
from tests.mailbox.rig import Rig, StandInHead
from tests.support.toy import VOCAB_SIZE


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

    def through_dispatch_too(self, num_programs, form, *arguments):
        direct(self, num_programs, form, *arguments)
        self._kernel[(num_programs,)](*arguments, num_warps=self._num_warps)

    # If Triton would choose another form of a kernel than the one that we keep, it compiles that.
    Launcher.__call__ = through_dispatch_too
    large = {"k": 5, "max_len": 1 << 20, "scope": "a", "memory_tokens": 4 << 20}
    for options in (large, large | {"has_courier": False}, {"k": 1, "ngram": False}):
        with Rig(num_slots=17, **options) as rig:
            rig.mailbox.post_wait_rule(1, WaitRule(1, 1))
            for count in range(1, 18):
                rig.add(count, [1] * count)
                rig.step({tag: [2] for tag in rig.requests}, k=count % (rig.k + 1))
            for tag in list(rig.requests):
                rig.finish(tag)

    for mixes in (True, False):
        with Rig(num_slots=17, k=5, scope="a") as rig:
            head = StandInHead.on(rig, mixes=mixes, samples=not mixes)
            if not mixes:
                head.predictions = torch.zeros(17, 2)
                logits = (torch.zeros(17, k, 150_000, dtype=torch.bfloat16) for k in (5, 2))
                rows = torch.zeros(17).int()
                candidates = torch.zeros(17, 2, 8).long()
                head.sampled = Sampled(*logits, rows, candidates)
            for count in range(1, 18):
                rig.add(count, [1] * count)
                said = {tag: [2] for tag in rig.requests}
                head.step(said, lambda *_: torch.zeros(VOCAB_SIZE).bfloat16(), k=1 + count % 5)
    head.edits.edit(head.logits[0])
