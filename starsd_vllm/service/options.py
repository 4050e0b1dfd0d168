"""The options of `starsd serve`."""

from __future__ import annotations

from dataclasses import dataclass

from starsd_vllm.errors import StarSDError
from starsd_vllm.options import boolean, number, option, text
from starsd_vllm.sources.options import SourceOptions


@dataclass(frozen=True)
class ServiceOptions(SourceOptions):
    host: str = option(
        "127.0.0.1",
        text,
        "The address that both ports bind to. `::` is every address, of IPv4 and IPv6.",
    )
    port: int = option(7400, number(1, 65535, whole=True), "The port that engines connect to.")
    http_port: int = option(
        7401, number(1, 65535, whole=True), "The port of /health, /status and /metrics."
    )
    ipc_path: str | None = option(None, text, "Also serve drafts on this Unix socket.")
    keys: str | None = option(
        None, text, "A folder from `starsd keygen`. Encrypt, and admit only its tenants."
    )
    insecure: bool = option(
        False,
        boolean,
        "Trust all who can connect: this machine's other users, and with `--host` the network.",
    )
    session_timeout_s: float = option(
        60, number(0.1, 86400), "Drop a session after this long without a word of it."
    )
    drain_timeout_s: float = option(
        8, number(0, 86400), "After SIGTERM, how long open sessions may go on. 0 stops at once."
    )

    def check(self) -> None:
        """What no single option shows."""
        if self.memory_only and self.model:
            raise StarSDError("--memory-only serves no draft model. Drop the flag or the model.")
        if not (self.model or self.memory_only):
            raise StarSDError(
                "name a draft model: starsd serve HuggingFaceTB/SmolLM2-135M-Instruct. "
                "Or serve without one: starsd serve --memory-only"
            )
        if self.learn and (self.memory_only or self.target_model):
            other = "--memory-only" if self.memory_only else "an EAGLE head"
            raise StarSDError(f"--learn trains a draft model, so it cannot be used with {other}.")
        if self.port == self.http_port:
            raise StarSDError(f"--port and --http-port are both {self.port}. Change one.")
