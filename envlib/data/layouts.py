"""The splits of a dataset's folder. The `datasets` library resolves its own layouts, without the network."""

import glob
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from envlib.data.file_names import data_files, split_name
from envlib.data.json_rows import json_values
from envlib.runtime.errors import DistaffError, first_line

Splits = dict[str, list[Path]]
"""The files of each split. Files whose names mention no split are under the empty name."""

SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5})")
_NOT_SPLITS = ("data", "part", "shard")
_DESCRIPTIONS = ("config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json")
_SIGNS_OF_A_DOWNLOAD = (".gitattributes", ".cache/huggingface", "dataset_infos.json", "data/*-of-[0-9]*")
# Other options of a config, such as `field` or `skiprows`, change what the rows of a file are.
_HARMLESS_OPTIONS = "data_files data_dir default description version features sep delimiter".split()  # noqa: SIM905
_USUAL_FORMAT = re.compile(r"\.(?:json|jsonl|ndjson|csv|tsv|parquet)(?:\.gz)?$", re.IGNORECASE)


def find_splits(folder: Path, config: str | None) -> Splits:
    """Return the splits of one config of a folder. Unless a README lists them, configs are subfolders."""
    readme = (folder / "README.md").read_bytes() if (folder / "README.md").is_file() else b""
    has_card = readme.lstrip().startswith(b"---")
    if has_card and b"\nconfigs:" in readme and (configs := _card_configs(folder)):
        return _declared_splits(folder, configs, config)
    downloaded = has_card or any(any(folder.glob(sign)) for sign in _SIGNS_OF_A_DOWNLOAD)
    if config:
        if subfolders := [path for path in (folder / config, folder / "data" / config) if path.is_dir()]:
            folder = subfolders[0]
        elif config != "default":
            raise DistaffError(
                f"{folder} has no config or subfolder '{config}'. To choose a split, give {folder}::{config}"
            )
    if (folder / "dataset_dict.json").is_file() or _is_saved(folder):
        return _saved_splits(folder)
    if (files := loose_files(folder)) and not downloaded:
        # In release 0.1.0, an archive or an Arrow file beside these formats was no part of the data.
        return _group([path for path in files if _USUAL_FORMAT.search(path.name)] or files, _split_in_name)
    return _inferred_splits(folder)


def loose_files(folder: Path) -> list[Path]:
    """Return the data files directly inside a folder, except those with which `datasets` describes data."""
    files = [path for path in data_files(folder) if path.name not in _DESCRIPTIONS]
    return [] if _is_saved(folder) else files


def split_keyword(path: Path) -> str:
    """Return the split that a file's name mentions last, such as `validation` for `hotpot_dev_v1.json`."""
    from datasets.data_files import SPLIT_KEYWORDS

    splits = {keyword: str(split) for split, keywords in SPLIT_KEYWORDS.items() for keyword in keywords}
    words = re.split(r"[-._ 0-9]", split_name(path)[0])
    return next((splits[word] for word in reversed(words) if word in splits), "")


@contextmanager
def _library_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` raises many unrelated types
        raise DistaffError(
            f"{folder} did not load as a dataset ({first_line(error)}). Copy it again, or give a data file"
        ) from None


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_splits(folder: Path) -> Splits:
    """Return the shards that `save_to_disk` wrote, and not the caches that `map` leaves beside them."""
    import datasets

    with _library_errors(folder):
        saved = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
    splits = saved if isinstance(saved, dict) else {"train": saved}
    return {name: [Path(file["filename"]) for file in split.cache_files] for name, split in splits.items()}


def _card_configs(folder: Path) -> Any:
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    with _library_errors(folder / "README.md"):
        return MetadataConfigs.from_dataset_card_data(DatasetCard.load(folder / "README.md").data)


def _declared_splits(folder: Path, configs: Any, config: str | None) -> Splits:
    """Return the splits that the YAML at the top of the README declares for a config."""
    from datasets.data_files import sanitize_patterns

    with _library_errors(folder):
        by_name = {str(name): options for name, options in configs.items()}  # YAML reads 2024 as a number
        name = config or str(configs.get_default_config_name())
    if name not in by_name:
        problem = f"has no config '{config}'" if config else "has several configs"
        raise DistaffError(f"{folder} {problem}. Give {folder}:CONFIG, with one of: {', '.join(by_name)}")
    options = by_name[name]
    if unknown := sorted(set(options).difference(_HARMLESS_OPTIONS)):
        raise DistaffError(
            f"{folder / 'README.md'}: the config '{name}' sets {unknown[0]}, which Distaff does not apply. "
            "Load the folder with `datasets`, and give the folder that `save_to_disk` writes"
        )
    base = folder / str(options.get("data_dir") or "")
    if not options.get("data_files"):
        return _inferred_splits(base) if base.is_dir() else {}
    with _library_errors(folder):
        patterns = sanitize_patterns(options["data_files"])
    return {split: _resolve(base, split_patterns) for split, split_patterns in patterns.items()}


def _inferred_splits(folder: Path) -> Splits:
    """Return the splits that the names of files and subfolders imply."""
    from datasets.data_files import DEFAULT_PATTERNS_ALL, EmptyDatasetError, get_data_patterns

    patterns = DEFAULT_PATTERNS_ALL
    with _library_errors(folder), suppress(EmptyDatasetError):
        patterns = get_data_patterns(glob.escape(str(folder.resolve())))
    files = _resolve(folder, ["**"])
    files = [path for path in files if path.parent != folder or not _is_description(path)] or files
    named = {} if patterns == DEFAULT_PATTERNS_ALL else patterns
    split_of = {path: str(split) for split in named for path in _resolve(folder, named[split])}
    # The library would train on `training_data/test.jsonl`, because it puts a folder's name first.
    divided = {path.parent for path in files if split_keyword(path) == "train"} - {
        folder / "test",
        folder / "validation",
    }
    for path in files:
        if (path.parent in divided or path not in split_of) and (split := _split_in_name(path)):
            split_of[path] = split
    if shards := [path for path in files if SHARD.match(path.name) and path.parent == folder / "data"]:
        files = shards
    elif folder not in divided and "train" in map(split_of.get, files):
        files = [path for path in files if path in split_of]
    elif any(path.parent == folder for path in files):
        # Data directly inside the folder is not joined with other data from its subfolders.
        files = [path for path in files if path.parent == folder or split_of.get(path, "train") != "train"]
    return _group(files, lambda path: split_of.get(path, ""))


def _resolve(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the data files that match any of the patterns, in the order in which `datasets` reads them."""
    from datasets.data_files import resolve_pattern

    root, files = folder.resolve(), []
    for pattern in patterns:
        if "://" in pattern or "::" in pattern:
            raise DistaffError(f"{folder / 'README.md'} lists {pattern}, which is not a file in the folder")
        with _library_errors(folder), suppress(FileNotFoundError):
            matches = resolve_pattern(pattern.removeprefix("./"), glob.escape(str(root)))
            files += [folder / Path(match).relative_to(root) for match in matches]
    saved = {
        parent: {shard.name for shard in _saved_splits(parent)["train"]}
        for parent in {path.parent for path in files}
        if _is_saved(parent)
    }
    files = [path for path in files if path.parent not in saved or path.name in saved[path.parent]]
    return [path for path in dict.fromkeys(files) if split_name(path)[1]]


def _is_description(path: Path) -> bool:
    """Whether a file is a single JSON object, as statistics and other descriptions of a dataset are."""
    if split_name(path)[1] != ".json" or split_keyword(path):
        return False
    locations = [where for where, _ in itertools.islice(json_values(path), 2)]
    return len(locations) == 1 and locations != [f"{path}, row 0"]


def _split_in_name(path: Path) -> str:
    """Return the split of a shard such as `test_sft-00000-of-00002.parquet`, or else the name's keyword."""
    shard = SHARD.match(path.name)
    return shard[1] if shard and shard[1] not in _NOT_SPLITS else split_keyword(path)


def _group(files: list[Path], split_of: Callable[[Path], str]) -> Splits:
    splits: Splits = {}
    for path in files:
        splits.setdefault(split_of(path), []).append(path)
    return splits
