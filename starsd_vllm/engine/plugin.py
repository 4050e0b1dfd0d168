"""The entry point that vLLM's plugin system calls, which registers our speculative methods.

Every vLLM process runs it, whether or not its engine uses us. So it imports nothing heavy, and it
raises only if the user has selected us in a way that cannot work.
"""

from __future__ import annotations

import inspect
import re
import sys
from typing import get_args

from starsd_vllm.engine.versions import HEAD_METHODS, has_speculators, wrong_adapter
from starsd_vllm.errors import StarSDError


def register() -> None:
    """Register `starsd` and each `starsd+METHOD`, on a vLLM that takes custom methods."""
    config_text = _speculative_config_text()
    is_selected = re.search(r"""method['"]?\s*[:= ]\s*['"]?starsd\b""", config_text)
    if not has_speculators():
        if is_selected:
            raise wrong_adapter()
        return
    if "starsd_vllm.RemoteProposer" in config_text:
        raise wrong_adapter()
    try:
        from vllm.config.speculative import MTPModelTypes
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError as error:
        if is_selected:
            raise StarSDError(
                f"this vLLM has no hook where starsd expects it ({error}). Upgrade starsd-vllm."
            ) from None
        return  # An engine that has not selected us must start as if we were not installed.

    register_speculative_method("starsd", "starsd_vllm.engine.speculator_config.StarSDConfig")
    # vLLM's recipes name the method `mtp` after the model's family, such as `qwen3_next_mtp`.
    methods = dict.fromkeys(get_args(MTPModelTypes), "mtp")
    methods |= {method: method for method in HEAD_METHODS}
    for name, method in methods.items():
        config = f"starsd_vllm.engine.speculator_config.{method}"
        register_speculative_method(f"starsd+{name}", config)


def _speculative_config_text() -> str:
    """Return the user's speculative config as text, from the command line and from EngineArgs.

    vLLM rejects a method that it does not know before it calls any hook, and does not say that
    another spelling would work. Loading the plugins is our only chance to say so. vLLM loads them
    in `EngineArgs.__post_init__`, so the call stack has the config that a program passed to `LLM`.
    """
    words = []
    if any(re.match(r"--speculative[-_]config|-sc\b", word) for word in sys.argv):
        words += sys.argv
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__post_init__":
            words.append(str(getattr(frame.f_locals.get("self"), "speculative_config", "")))
        frame = frame.f_back
    return " ".join(words)
