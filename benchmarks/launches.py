"""Counts the CUDA pass's launches and the bytes that they move. It needs no GPU, and times nothing.

The model is on torch's meta device, so nothing is computed. A launch is one of torch's operators
that is no view, or one of our kernels. It moves each of its tensors once, except that a lookup
reads only what it returns. The keys and values that attention must read are counted apart, and its
scratch space is left out. On a GPU some operators take several launches, and caches spare bytes.
"""

import collections
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

from benchmarks.common import arguments, save, show
from benchmarks.shapes import SHAPES, random_model
from starsd_vllm.models.batch import Span, make_batch, pages_for
from starsd_vllm.models.cache import CacheSize
from starsd_vllm.models.fused_model import FusedModel
from starsd_vllm.models.triton_runner import TritonRunner

CONTEXT = 128
# Rows that want a token, and the tokens of a prompt beside them.
PASSES = {"1 row": (1, 0), "256 rows": (256, 0), "8 rows and a prompt": (8, 248)}
PASSES["8 rows and a long prompt"] = (8, 1016)
_FREE = ("empty", "new_empty", "empty_like", "lift_fresh", "_unsafe_view")
_LOOKUPS = ("embedding", "index_select", "index_copy_")


def batch_of(num_rows, prompt_len, context=CONTEXT):
    """No two rows share a page."""
    width = pages_for(max(context, prompt_len))
    pages = [range(row * width, (row + 1) * width) for row in range(num_rows + 1)]
    spans = [Span(range(context), own, context - 1, context) for own in pages[:-1]]
    batch = make_batch(
        spans + [Span(range(prompt_len), pages[-1], 0, prompt_len)] * (prompt_len > 0)
    )
    batch.logit_scales = batch.logit_scales[:num_rows]
    return batch


class Counter(TorchDispatchMode):
    def __init__(self, cache):
        super().__init__()
        self.counts = collections.Counter()
        self._cache = {tensor.untyped_storage()._cdata for tensor in cache}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if not (operator.is_view or name in _FREE):
            tensors = [args[1:], result, result] if name in _LOOKUPS else [args, result]
            self._count("products" if name in ("mm", "addmm") else "others", tensors)
        return result

    def launch(self, kernel, *args, **_):
        named = zip(kernel.arg_names, args, strict=False)
        moved = [value for name, value in named if not name.startswith("partial_")]
        # These two touch only a few of their largest tensor's elements.
        self._count("others", [] if kernel.__name__ in ("merge_kernel", "choose_kernel") else moved)

    def _count(self, kind, values):
        tensors = [each for each in tree_leaves(values) if torch.is_tensor(each) and each.is_meta]
        own = [each for each in tensors if each.untyped_storage()._cdata not in self._cache]
        if tensors or not values:
            self.counts[f"{kind}_launches"] += 1
            self.counts[f"{kind}_mb"] += sum(each.nbytes for each in own) / 1e6


def count(runner, cache, batch):
    counter = Counter(cache)
    with counter, mock.patch.object(JITFunction, "run", autospec=True, side_effect=counter.launch):
        runner.predict(batch)
    return dict(sorted(counter.counts.items()))


def main():
    args, device, results = arguments(__doc__).parse_args(), torch.device("meta"), {}
    for name in SHAPES:
        model = random_model(name, device, torch.bfloat16)
        with (
            mock.patch.object(JITFunction, "run"),
            mock.patch.object(torch.Tensor, "__float__", return_value=2.0),  # Gemma's scales
        ):
            runner = TritonRunner(FusedModel(model, device, torch.bfloat16))
            runner.allocate(CacheSize(1 << 15, 8192, 1 << 15))
        for label, size in PASSES.items():
            figures = count(runner, runner.cache.tensors.values(), batch_of(*size))
            show(f"{name}, {label}", results.setdefault(f"{name}, {label}", figures))
    save(args, "launches", results)


if __name__ == "__main__":
    main()
