"""The `distaff` command line, and `distaff.run`, which starts a run from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from envlib.compat.importer import keep_old_names

if TYPE_CHECKING:
    from distaff.api import RunResult, run

__all__ = ["RunResult", "run"]


def __getattr__(name: str) -> Any:
    """Import `run` on first use, since every process of a run imports this package."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module("distaff.api"), name)


keep_old_names(__name__)
