"""The one exception that callers are meant to catch, and ways to describe the others."""

import re
import traceback


class StarSDError(Exception):
    """Something that the user can fix. The message names the cause."""


def first_line(error: Exception) -> str:
    """A library's complaint, short enough to quote. A line that ends in a colon goes on."""
    joined = re.sub(r":\s*\n\s*", ": ", str(error).strip())
    return joined.partition("\n")[0].rstrip(".")[:300] or type(error).__name__


def without_text(error: Exception) -> str:
    """An exception's type and traceback. Its text may quote token ids."""
    return f"{type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}"
