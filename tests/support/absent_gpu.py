"""Triton's real compiler and dispatch, for a GPU that is not there. Launches do nothing.

As a program, it runs steps of many shapes, and prints each kernel that that compiles.
"""

import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from starsd_vllm.client.pacing import Terms
from tests.mailbox.rig import Rig


def pretend(arch, on_load=lambda name: None):
    def load_binary(name, binary, shared_bytes, device):
        assert binary.startswith(b"\x7fELF")
        on_load(name)
        return object(), object(), 0, 0, 1024

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 << 10},
        ),
    )
    triton.runtime.driver.set_active(driver)


if __name__ == "__main__":
    pretend(int(sys.argv[1]), print)
    for options in ({"k": 5, "max_len": 1 << 17, "scope": "a"}, {"k": 1, "ngram": False}):
        with Rig(num_slots=17, **options) as rig:
            rig.mailbox.post_terms(1, Terms(1, 1))
            for count in range(1, 18):
                rig.add(count, [1] * count)
                rig.step({tag: [2] for tag in rig.requests}, k=count % (rig.k + 1))
            for tag in list(rig.requests):
                rig.finish(tag)
