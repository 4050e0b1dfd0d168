"""Builds llama.c for this CPU, and mirrors its structs.

Linear layers in the layout of linear.h, for the pass in C and for passes in torch.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from ctypes import c_float, c_int32, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from starsd_vllm.models.cache import host_zeros
from starsd_vllm.models.kernels import native
from starsd_vllm.models.kernels.int8 import quantize_rows

logger = logging.getLogger(__name__)

GROUP = 64
GROUP_BYTES = GROUP + 8
PANEL = 32
QUERIES = 6
MAX_STRIDE = 64  # the cells that attention scores at once, with the widest vectors

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_FLAGS = {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512bw", "-mavx512vl", "-mavx512vnni"]}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(ctypes.Structure):
    _fields_ = _fields(c_void_p, "weight scale bias") + _fields(c_int32, "inputs outputs")


class Layer(ctypes.Structure):
    _fields_ = (
        _fields(Linear, "qkv out gate_up down")
        + _fields(c_void_p, "attention_norm mlp_norm qk_norm")
        + _fields(c_int32, "window")
    )


class Model(ctypes.Structure):
    _fields_ = (
        _fields(ctypes.POINTER(Layer), "layers")
        + _fields(Linear, "output")
        + _fields(c_void_p, "final_norm cache")
        + _fields(c_int32, "num_layers hidden_size num_heads num_kv_heads head_dim num_cells")
        + _fields(c_int32, "threads")
        + _fields(c_float, "eps")
    )


class Batch(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "hidden cos sin")
        + _fields(c_void_p, "indices first_cells forks shifts session_starts logit_indices")
        + _fields(c_void_p, "logits projected attended scores groups")
        + _fields(c_int32, "num_tokens num_sessions num_logits scores_width")
    )


def instruction_set() -> str | None:
    """The best that this CPU has. torch's ATEN_CPU_CAPABILITY variable caps it."""
    capability = torch.backends.cpu.get_cpu_capability()
    if platform.system() != "Linux" or not capability.startswith("AVX"):
        return None
    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    return "avx512" if capability == "AVX512" and has_vnni else "avx2"


def find_compiler() -> list[str] | None:
    names = [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]
    return next((words for words in map(shlex.split, names) if shutil.which(words[0])), None)


@functools.cache
def build(isa: str) -> ctypes.CDLL:
    """Compile and load the kernels. That takes seconds, so nothing is kept on disk."""
    compiler = find_compiler()
    assert compiler is not None
    with tempfile.TemporaryDirectory(prefix="starsd-") as folder:
        path = os.path.join(folder, "llama.so")
        source = Path(__file__).with_name("llama.c")
        command = [*compiler, "-O3", "-shared", "-fPIC", *_FLAGS[isa], str(source), "-o", path]
        for threading in (["-fopenmp"], []):
            result = subprocess.run([*command, *threading, "-lm"], capture_output=True, text=True)
            if result.returncode == 0:
                break
        else:
            raise RuntimeError(f"{compiler[0]} failed: {result.stderr.strip()[-300:]}")
        library = ctypes.CDLL(path)
    if not threading:
        logger.warning(
            "%s has no OpenMP, so the C kernels run on one thread. Install libomp, or set CC=gcc.",
            compiler[0],
        )
    shared: list[Any] = [ctypes.POINTER(Model), ctypes.POINTER(Batch)]
    library.forward.argtypes = library.linear_layers.argtypes = shared
    library.top_k.argtypes = [*shared, c_void_p, c_int32, c_void_p, c_void_p]
    layer = ctypes.POINTER(Linear)
    library.project.argtypes = [layer, c_void_p, c_int32, c_void_p, c_void_p, c_int32]
    return library


def padded(size: int) -> int:
    return size + -size % native.GROUP


class Packed:
    """It owns all that its `struct` points to."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, room: Tensor, padding_bias: float = 0
    ) -> None:
        """`weight` is [sections, outputs, inputs], and each section is padded by itself.

        The int8 values go to the start of `room`.
        """
        bias = torch.zeros(weight.shape[:2]) if bias is None else bias.float().view(len(weight), -1)
        more_outputs, more_inputs = (-size % native.GROUP for size in weight.shape[1:])
        weight = pad(weight.float(), (0, more_inputs, 0, more_outputs)).flatten(0, 1)
        values, self._scale = quantize_rows(weight)
        outputs, inputs = values.shape
        self.values = room[: values.numel()]
        panels = values.view(torch.uint8).view(-1, native.PANEL, inputs // 4, 4).transpose(1, 2)
        self.values.view(panels.shape).copy_(panels ^ 128)
        self._bias = pad(bias, (0, more_outputs), value=padding_bias).contiguous()
        pointers = (tensor.data_ptr() for tensor in (self.values, self._scale, self._bias))
        self.struct = native.Linear(*pointers, inputs, outputs)


class NativeLinear(torch.nn.Module):
    """It is far more precise than torch's int8, which gives a row's activations a single scale."""

    def __init__(self, isa: str, threads: int, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._project = native.build(isa).project
        self._threads = threads
        self._num_outputs, num_inputs = weight.shape
        room = host_zeros((padded(self._num_outputs) * padded(num_inputs),), torch.uint8)
        self._packed = Packed(weight[None], bias, room)

    def forward(self, x: Tensor) -> Tensor:
        layer = self._packed.struct
        rows = pad(x, (0, layer.inputs - x.shape[-1])).contiguous()
        count = rows.numel() // layer.inputs
        y = x.new_empty((*x.shape[:-1], layer.outputs))
        groups = x.new_empty(count * layer.inputs // native.GROUP * native.GROUP_BYTES // 4)
        self._project(layer, rows.data_ptr(), count, groups.data_ptr(), y.data_ptr(), self._threads)
        return y[..., : self._num_outputs]
