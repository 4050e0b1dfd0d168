"""The Python side of the C kernels: it compiles llama.c, mirrors its structs, and packs weights.

The kernels are compiled at start-up, for this CPU's instruction set. `native_runner.py` runs whole
passes with them. `NativeLinear` makes their linear layers available to a pass in torch.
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
from starsd_vllm.models.kernels.int8 import quantize_rows

logger = logging.getLogger(__name__)

# These constants must match linear.h and attention.h.
GROUP = 64  # the activations that share a scale
# The size of a C `Group` in float32 values. It has GROUP bytes, a scale and a correction.
FLOATS_PER_GROUP = GROUP // 4 + 2
PANEL = 32  # the outputs whose weights are stored together
QUERIES = 6  # the queries that share one reading of the keys and values
MAX_STRIDE = 64  # the cells that attention scores at once, with the widest vectors

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_FLAGS = {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512bw", "-mavx512vl", "-mavx512vnni"]}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# These four structs mirror those of linear.h and llama.c, which describe their fields.
class Linear(ctypes.Structure):
    _fields_ = _fields(c_void_p, "weight scale bias") + _fields(c_int32, "inputs outputs")


class Layer(ctypes.Structure):
    _fields_ = (
        _fields(Linear, "qkv out gate_up down")
        + _fields(c_void_p, "attention_norm mlp_norm qk_norm")
        + _fields(c_int32, "sliding_window")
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
    """Return "avx512" or "avx2", whichever is this CPU's best, or None if the kernels cannot run.

    torch's ATEN_CPU_CAPABILITY variable caps the choice.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    if platform.system() != "Linux" or not capability.startswith("AVX"):
        return None
    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    return "avx512" if capability == "AVX512" and has_vnni else "avx2"


def find_compiler() -> list[str] | None:
    """Return the C compiler's command as a list of words, or None. $CC names it, if that is set."""
    names = [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]
    return next((words for words in map(shlex.split, names) if shutil.which(words[0])), None)


@functools.cache
def build(isa: str) -> ctypes.CDLL:
    """Compile and load the kernels. That takes only seconds, so nothing is cached on disk."""
    compiler = find_compiler()
    assert compiler is not None
    with tempfile.TemporaryDirectory(prefix="starsd-") as folder:
        path = os.path.join(folder, "llama.so")
        source = Path(__file__).with_name("llama.c")
        command = [*compiler, "-O3", "-shared", "-fPIC", *_FLAGS[isa], str(source), "-o", path]
        for openmp_flags in (["-fopenmp"], []):
            result = subprocess.run(
                [*command, *openmp_flags, "-lm"], capture_output=True, text=True
            )
            if result.returncode == 0:
                break
        else:
            raise RuntimeError(f"{compiler[0]} failed: {result.stderr.strip()[-300:]}")
        library = ctypes.CDLL(path)
    if not openmp_flags:
        logger.warning(
            "%s has no OpenMP, so the C kernels run on one thread. Install libomp, or set CC=gcc.",
            compiler[0],
        )
    model_and_batch: list[Any] = [ctypes.POINTER(Model), ctypes.POINTER(Batch)]
    library.forward.argtypes = model_and_batch
    library.linear_layers.argtypes = model_and_batch
    library.top_k.argtypes = [*model_and_batch, c_void_p, c_int32, c_void_p, c_void_p]
    layer = ctypes.POINTER(Linear)
    library.project.argtypes = [layer, c_void_p, c_int32, c_void_p, c_void_p, c_int32]
    return library


def padded(size: int) -> int:
    """Round a linear layer's number of inputs or outputs up to a multiple of GROUP."""
    return size + -size % GROUP


class PackedLinear:
    """A linear layer in the layout of linear.h. It keeps alive all that its `struct` points to."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, storage: Tensor, padding_bias: float = 0
    ) -> None:
        """Quantize `weight`, and write its int8 values to the start of `storage`.

        `weight` is [num_sections, num_outputs, num_inputs]. Each section is padded by itself, so
        that an MLP's gate and up projections each fill one half of the output. The outputs of the
        padding always equal `padding_bias`.
        """
        bias = torch.zeros(weight.shape[:2]) if bias is None else bias.float().view(len(weight), -1)
        output_padding = -weight.shape[1] % GROUP
        input_padding = -weight.shape[2] % GROUP
        weight = pad(weight.float(), (0, input_padding, 0, output_padding)).flatten(0, 1)
        values, self._scale = quantize_rows(weight)
        outputs, inputs = values.shape
        self.values = storage[: values.numel()]
        # [outputs / PANEL, inputs / 4, PANEL, 4]
        panels = values.view(torch.uint8).view(-1, PANEL, inputs // 4, 4).transpose(1, 2)
        self.values.view(panels.shape).copy_(panels ^ 128)  # Flipping the sign bit adds 128.
        self._bias = pad(bias, (0, output_padding), value=padding_bias).contiguous()
        self.struct = Linear(
            weight=self.values.data_ptr(),
            scale=self._scale.data_ptr(),
            bias=self._bias.data_ptr(),
            inputs=inputs,
            outputs=outputs,
        )


class NativeLinear(torch.nn.Module):
    """A torch module that runs one linear layer in C.

    It is far more precise than torch's int8 layers, which give a row's activations a single scale.
    """

    def __init__(self, isa: str, threads: int, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._project = build(isa).project
        self._threads = threads
        self._num_outputs, num_inputs = weight.shape
        storage = host_zeros((padded(self._num_outputs) * padded(num_inputs),), torch.uint8)
        self._packed = PackedLinear(weight[None], bias, storage)

    def forward(self, x: Tensor) -> Tensor:
        layer = self._packed.struct
        rows = pad(x, (0, layer.inputs - x.shape[-1])).contiguous()
        count = rows.numel() // layer.inputs
        y = x.new_empty((*x.shape[:-1], layer.outputs))
        groups = x.new_empty(count * layer.inputs // GROUP * FLOATS_PER_GROUP)  # scratch space
        self._project(layer, rows.data_ptr(), count, groups.data_ptr(), y.data_ptr(), self._threads)
        return y[..., : self._num_outputs]
