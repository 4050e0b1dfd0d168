"""The draft models' forward passes, over a KV cache of fixed slots.

This package knows nothing of scheduling. A source hands it a `Batch`, and gets back the likeliest
next tokens. Start with `batch.py`, which explains the cache's layout.

- Sources use `interface.py`, `batch.py` and `window.py`, none of which imports torch.
- At start-up, `loading.py` reads a model and `paths.py` picks a forward pass for it, which
  `self_check.py` verifies and `timing.py` measures.
- A model's layers are in `fused_model.py` or `transformers_model.py`, in terms of `ops.py`.
- `runner.py` runs those layers on any device, and `triton_runner.py` on a GPU. For x86 CPUs,
  `native_runner.py` has the whole pass in C.
- `eagle/` has the same for EAGLE heads.
"""
