"""Logs in vLLM's layout, for the processes that are ours."""

import logging


def log_to_stderr() -> None:
    logger = logging.getLogger("starsd_vllm")
    if not logger.handlers:
        handler = logging.StreamHandler()
        layout = "%(levelname)s %(asctime)s [%(filename)s:%(lineno)d] %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
