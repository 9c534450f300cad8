"""Handing freed memory back to the system."""

import ctypes


def release_free_memory() -> None:
    """glibc keeps what torch frees. Sampler and trainer take turns, so each would hold its peak for ever."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
