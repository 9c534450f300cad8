"""Finding the user's own source files, as opposed to those of Python, installed packages and Distaff."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = [
    Path(sysconfig.get_path("stdlib")).resolve(),
    *(_ROOT / package for package in ("distaff", "envlib", "modellib", "server", "trainer")),
]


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


def source_files(cls: type) -> dict[Path, ast.Module]:
    """Return the syntax trees of the files that define a class, and of the user's modules that they import.

    The import statements are read, so a module counts even if only a function imports it.
    """
    own_file = module_file(cls.__module__)
    pending = [module_file(base.__module__) for base in cls.__mro__]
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
