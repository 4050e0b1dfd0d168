"""The one exception that callers are meant to catch."""


class StarSDError(Exception):
    """Something that the user can fix. The message names the cause."""
