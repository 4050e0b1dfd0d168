"""What differs between vLLM's versions."""

from __future__ import annotations

import re

from starsd_vllm.errors import StarSDError

FIRST_WITH_SPECULATORS = (0, 34)
NEWEST_TESTED = (0, 35)


def vllm_version() -> tuple[int, int]:
    from vllm import __version__

    match = re.match(r"(\d+)\.(\d+)", __version__)
    found = (int(match[1]), int(match[2])) if match else (0, 0)
    # A build from source without tags calls itself "dev" or 0.1.
    return found if found > (0, 1) else NEWEST_TESTED


def has_speculators() -> bool:
    return vllm_version() >= FIRST_WITH_SPECULATORS


def wrong_adapter() -> StarSDError:
    version = "{}.{}".format(*vllm_version())
    if has_speculators():
        return StarSDError(
            f"starsd_vllm.RemoteProposer is for vLLM 0.22 to 0.33. On vLLM {version}, use "
            """--speculative-config '{"method": "starsd", "model": "tcp://HOST:7400", """
            """"num_speculative_tokens": 4}'"""
        )
    return StarSDError(
        f'The method "starsd" needs vLLM 0.34 or later. On vLLM {version}, set '
        """STARSD_ENDPOINT=tcp://HOST:7400 and use --speculative-config '{"method": """
        """"custom_class", "model": "starsd_vllm.RemoteProposer", "num_speculative_tokens": 4}'"""
    )


def refused_requests() -> str:
    """The requests that this vLLM rejects once any speculation is on."""
    beams = "beam search with allowed_token_ids"
    return beams if vllm_version() >= (0, 35) else f"min_p, logit_bias, or {beams}"
