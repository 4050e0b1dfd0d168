"""vLLM's entry point. Every vLLM process runs it, so it imports nothing heavy."""

from __future__ import annotations

import inspect
import re
import sys
from typing import get_args

from starsd_vllm.engine.versions import HEAD_METHODS, has_speculators, wrong_adapter
from starsd_vllm.errors import StarSDError


def register() -> None:
    selection = _speculative_config()
    selected = re.search(r"""method['"]?\s*[:= ]\s*['"]?starsd\b""", selection)
    if has_speculators():
        if "starsd_vllm.RemoteProposer" in selection:
            raise wrong_adapter()
        try:
            from vllm.config.speculative import MTPModelTypes
            from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
        except ImportError as error:
            if selected:  # for everyone else, we must change nothing
                raise StarSDError(
                    f"this vLLM has no hook where starsd expects it ({error}). Upgrade starsd-vllm."
                ) from None
            return
        register_speculative_method("starsd", "starsd_vllm.engine.speculator_config.StarSDConfig")
        # vLLM's recipes call `mtp` by their family's name, such as `qwen3_next_mtp`.
        methods = dict.fromkeys(get_args(MTPModelTypes), "mtp")
        methods |= {method: method for method in HEAD_METHODS}
        for name, method in methods.items():
            config = f"starsd_vllm.engine.speculator_config.{method}"
            register_speculative_method(f"starsd+{name}", config)
    elif selected:
        raise wrong_adapter()


def _speculative_config() -> str:
    """What the user asked for, as text, from the command line and from the calling EngineArgs.

    vLLM rejects a method that it does not know before it calls any hook, and does not say that
    another spelling would work. Loading the plugins is our only chance to say so.
    """
    words = []
    if any(re.match(r"--speculative[-_]config|-sc\b", word) for word in sys.argv):
        words += sys.argv
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__post_init__":
            words.append(str(getattr(frame.f_locals.get("self"), "speculative_config", "")))
    return " ".join(words)
