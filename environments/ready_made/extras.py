"""Importing the library of an optional extra, with the install command if it is missing."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from envlib import DistaffError

_ENVIRONMENTS = Path(__file__).resolve().parents[1]


def require(module: str, extra: str) -> None:
    """Raise a `DistaffError` unless a library is installed. This does not import it."""
    # Running `environments/textarena.py` as a script puts its folder on the path, where it hides the library.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _ENVIRONMENTS]
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:  # a folder of that name is not the library
        raise DistaffError(f"{module} is not installed. Install it with: pip install 'distaff[{extra}]'")


@functools.cache
def library(module: str, extra: str) -> Any:
    """Import a library, or one of its modules. This is cached, because every episode calls it."""
    require(module.partition(".")[0], extra)
    return importlib.import_module(module)
