"""Fingerprinting an environment: its settings, its code, its data and its tokenizer."""

import ast
import sys
import zlib
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from envlib.clients.http import FAILURES
from envlib.config import public_settings
from envlib.config.environment import code_keys
from envlib.data.fingerprints.digests import Digester, file_digest, short_digest, table_digest
from envlib.data.fingerprints.reads import Reads
from envlib.data.holdout import take_rule_used
from envlib.data.sources import data_files, split_name
from envlib.env.base import BaseEnv
from envlib.runtime.errors import DistaffError
from envlib.runtime.model_fingerprints import (
    folder_fingerprints,
    json_digest,
    model_fingerprints,
    tokenizer_fingerprints,
)
from envlib.runtime.pretrained import model_folder
from envlib.runtime.redaction import redact
from envlib.runtime.user_code.sources import is_library_file, syntax_trees
from envlib.storage.changes import DataInputs, Digests, Inputs
from envlib.storage.files import existing_path
from envlib.storage.history import env_settings
from envlib.storage.journal import FINGERPRINTS
from envlib.types.split_rule import SplitRule
from envlib.types.weight_version import UNSET

MAX_TASKS = 100_000
"""Of a longer list, only evenly spaced tasks are fingerprinted. Its files are still compared in full."""
_NOT_DATA = {".py", ".pyc", ".so", ".lock", ".safetensors", ".gguf"}
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/usr/lib/", "/usr/share/zoneinfo/")


class EnvInputs:
    """Watches an environment load its tasks, and describes what its results depend on.

    Tasks that are generated or read on access are never generated for this. Their files and code stand
    for them.
    """

    def __init__(self, env: BaseEnv) -> None:
        self._env, self._reads, self._loaded = env, Reads(), False
        self.split: SplitRule | None = None
        """The rule by which the environment split its tasks, if it called `hold_out`."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wrap the calls of `setup` and `tasks` in this."""
        take_rule_used()
        _ = self._code  # before a long `setup`, during which the files could be edited
        with self._reads.recording():
            yield
        self.split, self._loaded = self.split or take_rule_used(), True

    def of_environment(self) -> Inputs:
        """Return the environment's inputs. This needs no server."""
        settings = env_settings(public_settings(self._env.config))
        files = self._data.sources | self._data.opened
        contents, fingerprints = Digests(), Digests()
        for key, value in settings.items():
            paths = list(_paths_in(value))
            if key == "env.tokenizer_name" and value:
                with suppress(DistaffError):  # loading the tokenizer reports this
                    fingerprints |= (own := tokenizer_fingerprints(model_folder(value, weights=False)))
                    contents[key] = json_digest(own)
            elif models := list(filter(None, map(model_fingerprints, paths))):  # such as a reward model
                contents[key] = fingerprints[f"the model of {key}"] = json_digest(models)
            elif digests := sorted(files[name] for name in files if _is_under(Path(name), paths)):
                contents[key] = json_digest(digests)
        return Inputs(
            settings=settings,
            contents=contents,
            fingerprints=fingerprints,
            split=self.split,
            code=self._code[0],
            data=self._data,
        )

    def for_journal(self, data: bool) -> dict[str, Any]:
        """Return the entry that adds fingerprints to a journal's settings. `data` needs the tasks loaded."""
        inputs = self._of_server().updated(self.of_environment()) if data else self._of_server()
        if (
            inputs.data
        ):  # `env.eval_tasks` may change the held-out tasks, which `evaluate` compares one by one
            tasks = {split: digest for split, digest in inputs.data.tasks.items() if split == "train"}
            inputs.data = inputs.data.model_copy(update={"tasks": tasks})
        return {FINGERPRINTS: inputs.model_dump(exclude={"settings"})}

    def _of_server(self) -> Inputs:
        """Return the fingerprints of the model that the inference server holds, as far as they are known."""
        server, model = self._env.server, self._env.server.model
        folder = existing_path(model.source)
        fingerprints = folder_fingerprints(folder) if folder else {}
        contents = {"model": json_digest(fingerprints)} if fingerprints else {}
        if model.takes_token_ids:  # a hosted service has no such route
            with suppress(*FAILURES, ValueError, LookupError, TypeError):
                version = str(server.service.once("/../weight_info").json()["weight_version"])
                fingerprints["the server's weight version"] = "0" if version == UNSET else version
        return Inputs(contents=contents, fingerprints=fingerprints)

    def of_tasks(self, tasks: Sequence[Any], count: int) -> list[str]:
        """Return a digest of each of the first `count` tasks."""
        digest = Digester([self._env])
        return [short_digest(digest(tasks[index]).encode()) for index in range(min(len(tasks), count))]

    @cached_property
    def _code(self) -> tuple[Digests, set[Path]]:
        """The digests of the source files, and the data files that their string literals name.

        The literals reveal files that cannot be seen to be read: those that a module loads as it is imported,
        and those that native code opens.
        """
        digests, named = {}, set()
        values = [getattr(self._env.config, key) for key in code_keys(type(self._env.config))]
        specs = [spec for value in values for spec in (value if isinstance(value, list) else [value]) if spec]
        for path, tree in syntax_trees(type(self._env), (spec.partition(":")[0] for spec in specs)).items():
            digests[str(path)] = file_digest(path)
            for node in ast.walk(tree):
                text = node.value if isinstance(node, ast.Constant) else None
                if isinstance(text, str) and (text.endswith(".txt") or split_name(Path(text))[1]):
                    named |= {*_paths_in(text), *_paths_in(str(path.parent / text))}
        return digests, named

    @cached_property
    def _data(self) -> DataInputs:
        reads, settings = self._reads, public_settings(self._env.config)
        rows = {str(next(_paths_in(name), redact(name))): digest for name, digest in reads.rows.items()}
        skipped = [*map(Path, rows), *(Path(name).resolve() for name in reads.written)]
        opened = {Path(name).resolve() for name in reads.opened if not name.startswith(_SYSTEM_FOLDERS)}
        certain: set[Path] = set()
        for root in _paths_in([settings[key] for key in settings if key == "data" or key.endswith("_data")]):
            inside = {path for path in opened if path.is_relative_to(root)}
            certain |= (inside or set(data_files(root))) if root.is_dir() else {root}
        opened = {path for path in opened - certain if not (is_library_file(path) or _is_hidden(path))}
        named = (self._code[1] | set(_paths_in(settings))) - certain - opened

        def digests(paths: set[Path]) -> Digests:
            result, skip = Digests(), set(skipped)
            for path in sorted(paths):
                if path.suffix not in _NOT_DATA and skip.isdisjoint([path, *path.parents]):
                    with suppress(OSError, EOFError, zlib.error):  # then the environment cannot read it
                        result |= {str(path): file_digest(path)} if path.is_file() else {}
            return result

        tasks, complete = self._tasks()
        data = DataInputs(sources=rows | digests(certain), opened=digests(opened), named=digests(named))
        data.tasks, data.datasets = tasks, self._datasets()
        data.opaque = [] if complete else [name for name in data.opened if split_name(Path(name))[1]]
        return data

    def _tasks(self) -> tuple[Digests, bool]:
        """Return a digest of each split's tasks in any order, and whether it covers what they hold."""
        loaded = self._env.episode_runner.splits if self._loaded else {}
        splits = {split: tasks for split, tasks in loaded.items() if isinstance(tasks, Sized)}
        digests: Digests = {}
        digest, complete = Digester([self._env]), any(map(len, splits.values()))
        for split, tasks in splits.items():
            listed = isinstance(tasks, list | tuple)
            sample = tasks[:: 1 + len(tasks) // MAX_TASKS] if listed else []
            digests[split] = json_digest([len(tasks), sorted(map(digest, sample))])
            complete &= len(sample) == len(tasks) and not any(isinstance(task, int) for task in sample)
        return digests, complete

    def _datasets(self) -> Digests:
        if (library := sys.modules.get("datasets")) is None or not hasattr(library, "Dataset"):
            return {}
        values = {f"self.{name}": value for name, value in vars(self._env).items()}
        values |= {f"tasks('{split}')": tasks for split, tasks in self._env.episode_runner.splits.items()}
        for name, value in list(values.items()):
            if isinstance(value, library.DatasetDict):
                values |= {f"{name}['{split}']": dataset for split, dataset in value.items()}
        datasets = {name: value for name, value in values.items() if isinstance(value, library.Dataset)}
        return {f"the dataset {name}": table_digest(dataset.data) for name, dataset in datasets.items()}


def _paths_in(value: Any) -> Iterator[Path]:
    """Yield the existing files and folders that a setting's value names."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif path := existing_path(value):
        yield path


def _is_under(path: Path, roots: list[Path]) -> bool:
    return any(map(path.is_relative_to, roots))


def _is_hidden(path: Path) -> bool:
    """Whether a file is of the kind that holds credentials or a library's cache."""
    return path.name.startswith(".") or ".cache" in path.parts
