"""Sending a class or a function that a script or a notebook defines to the processes of a run.

A pickle is code. It is loaded only where a config names it in place of a `.py` file.
"""

import hashlib
import inspect
import json
import pickle
import re
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from envlib.runtime.errors import DistaffError, first_line

SUFFIX = ".pkl"
FORMAT = 1
SOURCES: dict[Any, Path] = {}
"""The source file of each class or function that this process has unpickled."""
_originals: dict[str, Any] = {}
"""What this process has pickled, by digest. Unpickling a class here would rebind the original's methods to a
frozen copy of their variables, and the next run of a sweep would get the previous one's values."""
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class PickledCode:
    """A class or function, pickled by value unless other processes can import it."""

    def __init__(self, value: Callable[..., Any]) -> None:
        self.name = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
        try:
            pickled = cloudpickle.dumps(value)
        except Exception as error:  # each object that it refers to fails in its own way
            raise DistaffError(
                f"{self.name} cannot be sent to the run's processes: {first_line(error)}. It uses a variable "
                "that holds something such as a lock, a file or a client. Create that in `setup` instead"
            ) from None
        # The caller's import paths are saved, because its modules are pickled by name.
        header = {
            "format": FORMAT,
            "python": _PYTHON,
            "path": [str(Path(entry).resolve()) for entry in sys.path],
        }
        self._content, self._source = json.dumps(header).encode() + b"\n" + pickled, _source_of(value)
        self._digest = hashlib.sha256(self._content).hexdigest()[:12]
        _originals[self._digest] = value

    def spec(self, folder: Path) -> str:
        """Return the `FILE:name` by which a config refers to the code, once it is saved under `folder`."""
        return f"{self._path(folder)}:{self.name}"

    def save(self, folder: Path) -> str:
        """Write the pickle, and beside it whatever source text is known. Return `spec`."""
        if not (path := self._path(folder)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            source_path(path).write_text(self._source, encoding="utf-8")
            (partial := path.with_suffix(".partial")).write_bytes(self._content)
            partial.replace(path)
        return self.spec(folder)

    def _path(self, folder: Path) -> Path:
        """Each version has its own folder, so a refused resume leaves the run's code as it was."""
        return folder / self._digest / f"{self.name}{SUFFIX}"


def source_path(path: Path) -> Path:
    """Return the file with a pickle's source text, by which a resume notices an edit."""
    return path.with_suffix(".source.py")


def load_module(path: Path, name: str) -> ModuleType:
    """Return a module called `name` whose only member is the pickled class or function."""
    with path.open("rb") as file:
        header = json.loads(file.readline())
        if header["format"] > FORMAT or header["python"] != _PYTHON:
            raise DistaffError(f"it needs Python {header['python']}, and the Distaff that wrote it")
        sys.path += [entry for entry in header["path"] if entry not in sys.path]
        if (value := _originals.get(path.parent.name)) is None:
            value = pickle.load(file)
            SOURCES[value] = source_path(path)
    module = ModuleType(name)
    setattr(module, path.stem, value)
    return module


def _source_of(value: Any) -> str:
    """Return the source of a function, or of a class's methods. A notebook has none for the class itself."""
    classes = [cls for cls in getattr(value, "__mro__", []) if not cls.__module__.startswith("envlib.")]
    members = [member for cls in classes for member in vars(cls).values()] if classes else [value]
    texts = []
    for member in members:
        if inspect.isfunction(function := getattr(member, "__func__", member)):
            with suppress(OSError):
                texts.append(textwrap.dedent(inspect.getsource(function)))
    return "\n\n".join(texts)
