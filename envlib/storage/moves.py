"""Recognizing and finding files whose project folder has been renamed or copied."""

import filecmp
import re
from pathlib import Path
from typing import Any

from envlib.runtime.model_fingerprints import folder_fingerprints
from envlib.storage.files import existing_path


def looks_moved(old: Any, new: Any) -> bool:
    """Whether a setting's two values name the same files, as far as one can tell without a fingerprint.

    The last names must be equal. If the old path still exists, the contents must be equal too.
    """
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(was == now or looks_moved(was, now) for was, now in zip(old, new, strict=True))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return looks_moved(list(old.values()), [new[key] for key in old])
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    if Path(old).name != Path(new).name or not Path(old).name:
        return False
    before, after = existing_path(old), existing_path(new)
    if before:
        return after is not None and _same_contents(before, after)
    # A setting may name a file that the environment has yet to write.
    folder_moved = existing_path(str(Path(new).parent)) and not existing_path(str(Path(old).parent))
    return old.startswith(("/", "~")) and bool(after or folder_moved)


def _same_contents(first: Path, second: Path) -> bool:
    if first.samefile(second):
        return True
    if not (first.is_dir() and second.is_dir()):
        return filecmp.cmp(first, second, shallow=False)
    if fingerprints := folder_fingerprints(first):
        return fingerprints == folder_fingerprints(second)
    names, others = ({path.name for path in folder.iterdir()} for folder in (first, second))
    return names == others and all(_same_contents(first / n, second / n) for n in names)


def relocated(value: Any, run_dir: Path, former_dir: str | None) -> Any:
    """Return saved settings in which each absolute path that moved along with the run has its new value.

    `former_dir` is where the run directory was when the settings were saved, if that is known.
    """
    if isinstance(value, dict):
        return {key: relocated(item, run_dir, former_dir) for key, item in value.items()}
    if isinstance(value, list):
        return [relocated(item, run_dir, former_dir) for item in value]
    if not (isinstance(value, str) and value.startswith("/")):
        return value
    named = re.fullmatch(r"(?s)(.*?\.(?:py|pkl))(:.*)", value)  # `env.type` may end in the name of a class
    source, member = named.groups() if named else (value, "")
    path, here = Path(source), run_dir.resolve()
    candidates = []
    if former_dir:
        old_root, new_root = Path(former_dir), here
        while old_root.name == new_root.name != "":
            old_root, new_root = old_root.parent, new_root.parent
        if path.is_relative_to(old_root):
            candidates = [new_root / path.relative_to(old_root)]
    elif not existing_path(str(path)):
        tails = [Path(*path.parts[start:]) for start in range(2, len(path.parts))]
        candidates = [root / tail for tail in tails for root in here.parents[:-1]]
    found = next((candidate for candidate in candidates if existing_path(str(candidate))), path)
    return value if found == path else f"{found}{member}"
