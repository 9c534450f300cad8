"""Warnings about something that recurs in every group."""

import logging
from functools import cache

log = logging.getLogger("distaff")


@cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one before."""
    log.warning("%s", message)
