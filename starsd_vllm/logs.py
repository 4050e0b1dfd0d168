"""What we write for people: logs in vLLM's layout, and a peer's text made safe to show."""

import logging


def log_to_stderr() -> None:
    logger = logging.getLogger("starsd_vllm")
    if not logger.handlers:
        handler = logging.StreamHandler()
        layout = "%(levelname)s %(asctime)s [%(filename)s:%(lineno)d] %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


def plain(text: str, max_len: int = 1024) -> str:
    return "".join(char if char.isprintable() else "?" for char in text[:max_len])
