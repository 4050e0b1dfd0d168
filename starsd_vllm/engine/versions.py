"""What differs between vLLM's versions."""

from __future__ import annotations

import json
import re

from starsd_vllm.errors import StarSDError

PATCHABLE = (0, 21)  # see patches/
FIRST_WITH_PROPOSERS = (0, 22)
FIRST_WITH_SPECULATORS = (0, 34)
FIRST_WITH_REQUEST_FIELDS = (0, 35)  # it shows us a request's sampling parameters
# Before it, an MTP head of several modules reads outside its cache of inputs whenever the target
# rejects more tokens than the head drafts. So no draft may be longer than such a head's own.
FIRST_TO_CONTINUE_MODULES = (0, 35)
NEWEST_TESTED = (0, 36)
# vLLM's own methods that we can work beside, as "starsd+mtp" and so on.
HEAD_METHODS = ("mtp", "eagle3", "eagle", "dflash", "dspark", "dfly", "draft_model")


def vllm_version() -> tuple[int, int]:
    from vllm import __version__

    return _parse(__version__)


def installed_version() -> tuple[int, int] | None:
    """vLLM's version, if it is installed. Importing it would take seconds."""
    from importlib import metadata

    try:
        return _parse(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return None


def _parse(version: str) -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", version)
    found = (int(match[1]), int(match[2])) if match else (0, 0)
    # A build from source without tags calls itself "dev" or 0.1.
    return found if found > (0, 1) else NEWEST_TESTED


def has_speculators() -> bool:
    return vllm_version() >= FIRST_WITH_SPECULATORS


def selection(
    version: tuple[int, int], endpoint: str, k: int, **more: object
) -> tuple[dict[str, str], str]:
    """The variables and the `--speculative-config` that select our plugin on this vLLM."""
    if version >= FIRST_WITH_SPECULATORS:
        env = {}
        config = {"method": "starsd", **({"model": endpoint} if endpoint else {})}
    else:
        env = {"STARSD_ENDPOINT": endpoint}
        config = {"method": "custom_class", "model": "starsd_vllm.RemoteProposer"}
    return env, json.dumps({**config, "num_speculative_tokens": k, **more})


def selection_beside(method: str, k: int, options: dict[str, object], **more: object) -> str:
    """The `--speculative-config` for an engine that keeps its head. Empty options are left out."""
    config = {"method": f"starsd+{method}", "num_speculative_tokens": k, **more}
    given = {name: value for name, value in options.items() if value}
    return json.dumps({**config, "speculator_options": given})


def wrong_adapter() -> StarSDError:
    env, config = selection(vllm_version(), "tcp://HOST:7400", 4)
    if has_speculators():
        mistake = "starsd_vllm.RemoteProposer is for vLLM 0.22 to 0.33"
    else:
        mistake = 'The method "starsd" needs vLLM 0.34 or later, also beside a head'
    setting = "".join(f"set {name}={value} and " for name, value in env.items())
    version = "{}.{}".format(*vllm_version())
    return StarSDError(
        f"{mistake}. On vLLM {version}, {setting}use --speculative-config '{config}'"
    )


def refused_requests() -> str:
    """The requests that this vLLM rejects once any speculation is on."""
    beams = "beam search with allowed_token_ids"
    return beams if vllm_version() >= (0, 35) else f"min_p, logit_bias, or {beams}"
