"""Importing the user's own code, and telling its files from those of Python, packages and Distaff."""

import ast
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.user_code import pickled

FILE_SUFFIXES = (".py", pickled.SUFFIX)
"""A source with one of these endings is a file, and any other is the name of a module."""
_ROOT = Path(__file__).resolve().parents[3]
_LIBRARIES = [
    Path(sysconfig.get_path("stdlib")).resolve(),
    *(_ROOT / package for package in ("distaff", "envlib", "modellib", "server", "trainer")),
]


def import_source(source: str, prefix: str) -> ModuleType:
    """Import a module by its name, or run a `.py` file as a module that is called `prefix` plus its stem.

    The user's other files become importable, but cannot shadow Distaff's `server` or `trainer`.
    """
    path = Path(source).expanduser().resolve() if source.endswith(FILE_SUFFIXES) else None
    if path and path.suffix == pickled.SUFFIX:
        return pickled.load_module(path, prefix + path.stem)
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if path is None:
        return importlib.import_module(source)
    spec = importlib.util.spec_from_file_location(prefix + path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_function(path: str, key: str, modules: dict[str, ModuleType] | None = None) -> Callable[..., Any]:
    """Import the function that `FILE.py:name` or `module:name` names. `key` is the setting, for messages.

    Calls that share a dict of `modules` run each file once, so that its functions share its variables.
    """
    modules = {} if modules is None else modules
    source, _, name = path.rpartition(":")
    if not source or not name.isidentifier():
        raise DistaffError(f"{key} must be FILE.py:name or module:name, but is '{path}'")
    if source.endswith(FILE_SUFFIXES) and not Path(source).expanduser().is_file():
        raise DistaffError(f"{key}: there is no file '{source}' (looked from {Path.cwd()})")
    try:
        module = modules[source] = modules.get(source) or import_source(source, "distaff_user_")
    except Exception as error:  # the user's code can raise anything
        raise DistaffError(
            f"{key}: {source} failed to import: {type(error).__name__}: {first_line(error)}"
        ) from None
    if not callable(function := getattr(module, name, None)):
        own = [
            n for n, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
        ]
        raise DistaffError(
            f"{key}: {source} has no function '{name}'. It defines: {', '.join(own) or 'none'}"
        )
    return function


def located(spec: Any, folder: Path) -> Any:
    """Make the file in `FILE.py[:name]`, or in each of a list, absolute. Any other value is left as it is.

    The file is looked for in `folder` first, and then in the working directory.
    """
    if isinstance(spec, list):
        return [located(item, folder) for item in spec]
    source, colon, member = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    if source.endswith(FILE_SUFFIXES):
        for path in (folder / source, Path(source).expanduser()):
            if path.is_file():
                return f"{path.resolve()}{colon}{member}"
    return spec


def is_library_file(path: Path) -> bool:
    """Whether a resolved path belongs to Python, to an installed package or to Distaff."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or any(map(path.is_relative_to, _LIBRARIES))


def module_file(name: str) -> Path | None:
    """Return the source file of a module, without importing it."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        return Path(file).resolve() if isinstance(file, str) else None
    return next(filter(None, (_file_under(Path(folder), name) for folder in sys.path)), None)


def file_of(source: str) -> Path | None:
    """Return the file with the source text of a `.py` file, a pickle or a module, without importing it."""
    if not source.endswith(FILE_SUFFIXES):
        return module_file(source)
    path = Path(source).expanduser().resolve()
    return path if path.suffix == ".py" else pickled.source_path(path)


def syntax_trees(cls: type, sources: Iterable[str] = ()) -> dict[Path, ast.Module]:
    """Return the syntax trees of the files that define a class, and of the user's modules that they import.

    The import statements are read, so a module counts even if only a function imports it. `sources` are
    further files or modules to start from.
    """
    own_file = pickled.SOURCES.get(cls) or module_file(cls.__module__)
    pending = [*(module_file(base.__module__) for base in cls.__mro__), *map(file_of, sources), own_file]
    trees: dict[Path, ast.Module] = {}
    while pending:
        path = pending.pop()
        if not path or path in trees or path.suffix != ".py" or (path != own_file and is_library_file(path)):
            continue
        try:
            trees[path] = ast.parse(path.read_bytes())
        except OSError:
            continue
        except (SyntaxError, ValueError):  # Python reports this, if the module is ever imported
            trees[path] = ast.Module([], [])
        pending += _imported_files(path, trees[path])
    return trees


def _imported_files(path: Path, tree: ast.Module) -> Iterator[Path | None]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (module_file(name) for alias in node.names for name in _with_packages(alias.name))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                for name in _with_packages(".".join(filter(None, [node.module, alias.name]))):
                    folder = path.joinpath(*[".."] * node.level).resolve()
                    yield _file_under(folder, name) if node.level else module_file(name)


def _with_packages(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _file_under(folder: Path, name: str) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    files = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))
    return next((file.resolve() for file in files if file.is_file()), None)
