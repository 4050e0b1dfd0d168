"""What an engine would let a logged request share."""

from __future__ import annotations

from starsd_vllm.client.access import depends_on_seed, opts_out
from starsd_vllm.evaluate.logs.exchange import Json

SEEDED, OPTED_OUT, HAS_MEDIA = "have a seed", "opt out", "have images or other media"


def sharing(request: Json, *, has_media: bool = False) -> tuple[Json, str]:
    """The arguments of `DraftClient.open`, and why it stays in its engine, if it does."""
    extra = request.get("vllm_xargs")
    extra = extra if isinstance(extra, dict) else {}
    seed, temperature = request.get("seed"), request.get("temperature")
    # The API takes a seed of -1 for none. Without a temperature, nearly every model samples.
    causes = {
        SEEDED: depends_on_seed(None if seed == -1 else seed, temperature not in (0, "0")),
        OPTED_OUT: opts_out(extra),
        HAS_MEDIA: has_media,
    }
    if cause := next(filter(causes.get, causes), ""):
        return {"remote": False}, cause
    options: Json = {}
    scope, salt = extra.get("starsd_scope"), request.get("cache_salt")
    if scope not in (None, ""):
        options["scope"] = str(scope)
    if salt not in (None, ""):
        options["cache_salt"] = str(salt)
    if (
        scope == ""
        or request.get("store") in (False, "false")
        or request.get("repetition_detection")
    ):
        options["store"] = False
    return options, ""
