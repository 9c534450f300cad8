"""Choosing the files of a folder that are read, so that no test split is trained on by accident."""

import logging
from collections import Counter
from pathlib import Path

from envlib.data.holdout import current_rule
from envlib.data.layouts import SHARD, Splits, find_splits, loose_files, split_keyword
from envlib.runtime.errors import DistaffError

log = logging.getLogger("distaff")


def folder_files(folder: Path, config: str | None, split: str | None) -> list[Path]:
    """Return the files that hold one split of a folder, in the order in which they are read.

    Args:
        folder: A folder of data files, or a dataset from `save_to_disk` or `hf download`.
        config: A config that the folder's README declares, or else a subfolder.
        split: The name of a split, or `all`. The default is `train`, and every file that has no split.

    Raises:
        DistaffError: If the folder lacks the config or the split, or if it is unclear which one is meant.
    """
    if not (config or split) and len(files := list(folder.iterdir())) == 1 and files == loose_files(folder):
        return files  # there is nothing to choose, and importing `datasets` takes a second
    splits, source = find_splits(folder, config), f"{folder}:{config or ''}"
    if not any(splits.values()):
        raise DistaffError(
            f"{source.removesuffix(':')} holds no rows. Data files are JSON, JSONL, CSV, parquet or Arrow"
        )
    if split == "all" and split not in splits:
        files = _union(splits)
    elif split:
        files = splits.get(split) or (splits.get("", []) if split == "train" else [])
    else:
        files = _default_files(folder, splits, source)
    if not (config or split) and _keeps_every_loose_file(folder, splits, files):
        return loose_files(folder)
    if not files:
        names = [name or "train" for name, paths in splits.items() if paths]
        raise DistaffError(
            f"{source.removesuffix(':')} has no data files for the split '{split or 'train'}'. "
            f"Give {source}:SPLIT, with one of: {', '.join(dict.fromkeys([*names, 'all']))}"
        )
    if not (config or split):
        _warn_of_the_choice(folder, files)
    _warn_of_missing_shards(files)
    return files


def _keeps_every_loose_file(folder: Path, splits: Splits, files: list[Path]) -> bool:
    """Whether the folder belongs to a run of the first release, which read all of its splits as one set."""
    loose = loose_files(folder)
    if len(loose) <= len(files) or loose != _union(splits) or current_rule() != "ranked":
        return False
    log.warning("reading %s as one set, as this run did under the first release", _names(loose))
    return True


def _union(splits: Splits) -> list[Path]:
    return sorted({path for files in splits.values() for path in files})


def _default_files(folder: Path, splits: Splits, source: str) -> list[Path]:
    if "train" in splits:
        return sorted(splits["train"] + splits[""]) if "" in splits else splits["train"]
    files = _union(splits)
    is_flat = all(path.parent == folder for path in files)
    if not is_flat and "" in splits and all(path.parent == folder for path in splits[""]):
        return splits[""]
    if is_flat and len(splits) == 1:
        return files
    for_evaluation = [path for path in files if split_keyword(path) in ("validation", "test")]
    if not (for_evaluation or splits.keys() & {"validation", "test"}):
        return files if is_flat or len(splits) == 1 else []
    if not (is_flat and "" in splits):
        return []
    # Without a training file beside it, a name such as `unit_test_tasks.jsonl` need not mean a split.
    log.warning(
        "%s is read with the other files of %s. If it is for evaluation only, give %s:train",
        _names(for_evaluation),
        folder,
        source,
    )
    return files


def _warn_of_the_choice(folder: Path, files: list[Path]) -> None:
    read = {path.absolute() for path in files}
    if left_out := [path for path in loose_files(folder) if path.absolute() not in read]:
        log.warning(
            "reading %s of %s, and not %s. To read another split, give %s::SPLIT, or %s::all for every split",
            *(_names(files), folder, _names(left_out), folder, folder),
        )
    if len(parents := sorted({path.parent for path in files})) > 1:
        log.warning(
            "reading %s as one dataset. If they are configs, choose one with %s:CONFIG",
            _names(parents),
            folder,
        )


def _warn_of_missing_shards(files: list[Path]) -> None:
    """Warn of an interrupted download. It is no error, since people also download a few shards on purpose."""
    shards = [(path.parent / shard[1], int(shard[3])) for path in files if (shard := SHARD.match(path.name))]
    for (name, total), count in Counter(shards).items():
        if count < total:
            log.warning(
                "%s has only %d of its %d shards. Download the others to read every row", name, count, total
            )


def _names(paths: list[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(path.name for path in paths[:3]) + more
