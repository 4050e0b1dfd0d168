"""One speculative-decoding draft service for a fleet of vLLM engines.

The public API is `DraftClient`, `RemoteProposer`, `StarSDError` and the module `ray`. The other
submodules are internal.
"""

from typing import TYPE_CHECKING, Any

from starsd_vllm.errors import StarSDError

if TYPE_CHECKING:
    from starsd_vllm.client.draft_client import DraftClient
    from starsd_vllm.engine.proposer import RemoteProposer

__all__ = ["DraftClient", "RemoteProposer", "StarSDError"]


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this package, even if its engine does not use us. So the heavy
    # modules are imported only on demand.
    if name == "DraftClient":
        from starsd_vllm.client.draft_client import DraftClient

        return DraftClient
    if name == "RemoteProposer":
        from starsd_vllm.engine.proposer import RemoteProposer

        return RemoteProposer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
