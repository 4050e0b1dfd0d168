"""The options of `starsd serve`."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from starsd_vllm.errors import StarSDError
from starsd_vllm.options import boolean, number, option, text
from starsd_vllm.sources.options import SourceOptions

# Each of these options describes one checkpoint, so it cannot be given with several models.
_FOR_ONE_MODEL = (
    "target_model",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "code_revision",
    "hf_config_path",
    "hf_overrides",
)


@dataclass(frozen=True)
class ServiceOptions(SourceOptions):
    """All options of `starsd serve`. Each is a flag, and an environment variable."""

    host: str = option(
        "127.0.0.1",
        text,
        "The address that both ports listen on. `::` means every IPv4 and IPv6 address.",
    )
    port: int = option(7400, number(1, 65535, whole=True), "The port that engines connect to.")
    http_port: int = option(
        7401, number(1, 65535, whole=True), "The port that serves /health, /status and /metrics."
    )
    ipc_path: str | None = option(None, text, "Also serve drafts on this Unix socket.")
    keys: str | None = option(
        None,
        text,
        "A folder of keys from `starsd keygen`. With it, the service encrypts its connections "
        "and admits only the tenants that have a key there.",
    )
    insecure: bool = option(
        False,
        boolean,
        "Without `--keys`, trust everyone who can connect. That includes this machine's other "
        "users, and the whole network if `--host` is not a loopback address.",
    )
    session_timeout_s: float = option(
        60,
        number(0.1, 86400),
        "Close a session if its engine has sent nothing about it for this long.",
    )
    drain_timeout_s: float = option(
        8,
        number(0, 86400),
        "How long the service keeps drafting for open sessions after SIGTERM. With 0, it "
        "stops at once.",
    )

    @property
    def model_names(self) -> list[str]:
        """The draft models to serve, which `model` lists with commas between them."""
        if not self.model:
            return []
        if os.path.exists(os.path.expanduser(self.model)):  # A folder's name may have a comma.
            return [self.model]
        return [name.strip() for name in self.model.split(",")]

    def for_each_model(self) -> list[ServiceOptions]:
        """Each model's own options, in the order of loading. The models share memory equally."""
        names = self.model_names
        found = []
        for count, name in enumerate(names, 1):
            own = replace(self, model=name)
            if self.kv_cache_memory_bytes:
                num_bytes = max(self.kv_cache_memory_bytes // len(names), 1)
                own = replace(own, kv_cache_memory_bytes=num_bytes)
            if self.gpu_memory_utilization:
                # This is the whole process's share, so it includes the models before this one.
                share = self.gpu_memory_utilization * count / len(names)
                own = replace(own, gpu_memory_utilization=share)
            found.append(own)
        return found

    def check(self) -> None:
        """Raise StarSDError if the options do not fit together."""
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
        self._check_names()
        if self.port == self.http_port:
            raise StarSDError(f"--port and --http-port are both {self.port}. Change one.")

    def _check_names(self) -> None:
        names = self.model_names
        if not all(names):
            raise StarSDError(f"the list of models has an empty name: {self.model!r}.")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise StarSDError(f"the model {repeated[0]} is named twice.")
        given = [name for name in _FOR_ONE_MODEL if getattr(self, name)]
        if len(names) > 1 and given:
            flag = "--" + given[0].replace("_", "-")
            raise StarSDError(
                f"{flag} describes one model, and there are {len(names)}. "
                "Save that model in a folder as you want it and name the folder, or serve it alone."
            )
