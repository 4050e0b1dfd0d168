"""Sets up our log, and makes text from a peer safe to show to people."""

import logging


def log_to_stderr() -> None:
    """Log to stderr in vLLM's layout, unless our logger already has a handler."""
    logger = logging.getLogger("starsd_vllm")
    if not logger.handlers:
        handler = logging.StreamHandler()
        layout = "%(levelname)s %(asctime)s [%(filename)s:%(lineno)d] %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


def plain(text: str, max_len: int = 1024) -> str:
    """Cut an untrusted text short, and replace each unprintable character with "?"."""
    return "".join(char if char.isprintable() else "?" for char in text[:max_len])
