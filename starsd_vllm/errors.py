"""The one exception that callers are meant to catch, and two ways to describe any other."""

import re
import traceback


class StarSDError(Exception):
    """A problem that the user can fix. The message names the cause."""


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, short enough to quote in one of ours.

    A line that ends in a colon is joined with the next. An empty message gives the error's type.
    """
    joined = re.sub(r":\s*\n\s*", ": ", str(error).strip())
    return joined.partition("\n")[0].rstrip(".")[:300] or type(error).__name__


def without_text(error: Exception) -> str:
    """Return an error's type and traceback, but not its message, which may quote token ids."""
    return f"{type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}"
