"""The log format of every process."""

import logging

CHATTY = "asyncio", "filelock", "httpcore", "httpcore2", "httpx", "httpx2", "matplotlib", "uvicorn"
"""Libraries whose lower levels would bury the lines of the host and its plugins."""


def configure_logging(level: str = "info") -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S")
    root = logging.getLogger()
    root.setLevel(level.upper())
    for name in CHATTY:
        logging.getLogger(name).setLevel(max(root.level, logging.WARNING))
