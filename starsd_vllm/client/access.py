"""What an engine says of a request as it admits it, and what that request may share."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

# A higher one is passed on as this.
MAX_TEMPERATURE = 100.0


class Access(enum.IntFlag):
    """Without any of these, a request is drafted from its own history alone."""

    NONE = 0
    SERVICE = 1  # its tokens go to the service, which drafts for it
    READS_ANSWERS = 2  # the engine's recent answers draft for it
    JOINS_ANSWERS = 4  # its own answer becomes one of them
    ALL = SERVICE | READS_ANSWERS | JOINS_ANSWERS
    # A request with a scope of its own must not write to the engine's.
    NARROWED = SERVICE | READS_ANSWERS


def opts_out(vllm_xargs: Mapping[str, Any]) -> bool:
    return str(vllm_xargs.get("starsd")).lower() in ("off", "false", "0")


def access_of(narrowed: bytes, adapter: bytes) -> Access:
    """The most that a request may have. The engine's recent answers are all the base model's."""
    return Access.SERVICE if adapter else Access.NARROWED if narrowed else Access.ALL


class Admission(NamedTuple):
    num_cached: int  # the service may reuse a cached prefix this far
    temperature: float
    access: Access
    prompt_len: int  # the rest of the history is the answer
    # As in `Open`:
    narrowed: bytes = b""
    adapter: bytes = b""

    @property
    def is_kept(self) -> bool:
        """It wants drafts, but stays in the engine. One that wants none has no `prompt_len`."""
        return Access.SERVICE not in self.access and self.prompt_len > 0
