"""`distaff.run`: starting a run from a script or a notebook."""

import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distaff.environments import with_located_files
from distaff.launcher.run import default_run_dir, launch
from envlib.config.loading import assign, config_of, find_config, read_yaml
from envlib.config.resume import follow_moves
from envlib.env.base import BaseEnv
from envlib.runtime.errors import DistaffError
from envlib.runtime.user_code.pickled import PickledCode
from envlib.storage.run_dir import read_metrics

CODE = "code"
"""The folder of a run that holds the classes and functions which were passed as objects."""


@dataclass(frozen=True)
class RunResult:
    """A finished run. `metrics` has a dict for each line of its `metrics.jsonl`, from step 0 on."""

    run_dir: Path
    metrics: list[dict[str, float]]

    def __repr__(self) -> str:
        return f"RunResult(run_dir={self.run_dir!r}, metrics=<{len(self.metrics)} steps>)"


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    env: type[BaseEnv] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    start_from: str | os.PathLike[str] | None = None,
    allow_changes: bool = False,
) -> RunResult:
    """Start or resume a training run as `distaff run` does, and return once it has ended.

        for rate in (1e-5, 4e-5):
            result = distaff.run("base.yaml", env=MyEnv, overrides={"trainer.learning_rate": rate})
            print(rate, result.metrics[-1]["eval/myenv/reward"])

    The run has its own processes. A class or function that a script or a notebook defines is sent to them
    with cloudpickle, along with the current values of the variables that it uses.

    Args:
        config: The path of a YAML file, the name of a recipe, or a dict of the same keys. In a dict,
            `env.type` may be a class, and `env.reward`, `trainer.loss` and `trainer.advantage` functions.
        env: The environment's class, in place of the config's `env.type`.
        run_dir: The run's directory. If it holds a run, that run is resumed. For a file or a recipe alone,
            the default is that of the command. Otherwise each call gets a new folder under `runs/`.
        overrides: Values by their dotted keys, as with `--set`.
        start_from: `RUN` or `RUN:STEP`, as with `--from`.
        allow_changes: As with `--allow-changes`.

    Raises:
        DistaffError: If the config is invalid, or the run fails.
        KeyboardInterrupt: After an interrupt, once the trainer has saved and every process has ended.
    """
    if env is not None and not (isinstance(env, type) and issubclass(env, BaseEnv)):
        raise DistaffError(f"env must be a subclass of BaseEnv, and not an instance, but is {env!r:.60}")
    name = None if isinstance(config, Mapping) else os.fspath(config)
    source = None if name is None else find_config(name)
    values = _copied(config) if source is None else follow_moves(name, read_yaml(source))
    for key, value in {**(overrides or {}), **({"env.type": env} if env else {})}.items():
        assign(values, key, _copied(value))
    objects = _code_in(values)
    for section, key, code in objects:  # the real paths depend on the run directory
        section[key] = code.spec(Path(CODE))
    stem = source.stem if source else objects[0][2].name.lower() if objects else "run"
    folder = Path(run_dir).expanduser() if run_dir else default_run_dir(stem, config_of(values, name))
    if not run_dir and (source is None or objects or overrides or start_from):
        folder = _new_folder(folder)
    for section, key, code in objects:
        section[key] = code.save(folder.resolve() / CODE)
    resolved = with_located_files(config_of(values, name), source.parent if source else Path())
    launch(resolved, source, folder, allow_changes, os.fspath(start_from) if start_from else None)
    return RunResult(folder, read_metrics(folder))


def _copied(value: Any) -> Any:
    """Return a copy of nested dicts and lists, with paths as text, so that the caller's stay unchanged."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _code_in(values: dict[str, Any]) -> list[tuple[Any, Any, PickledCode]]:
    """Return the section and the key of each class or function in a config, with its pickle."""
    envs, trainer = values.get("env"), values.get("trainer")
    entries = envs if isinstance(envs, list) else [envs]
    places = [(entry, key) for key in ("type", "reward") for entry in entries]
    places += [(trainer, "loss"), (trainer, "advantage")]
    present: list[tuple[Any, Any]] = [(at, key) for at, key in places if isinstance(at, dict) and key in at]
    present += [(at[key], n) for at, key in present if isinstance(at[key], list) for n in range(len(at[key]))]
    return [(section, key, PickledCode(section[key])) for section, key in present if callable(section[key])]


def _new_folder(wanted: Path) -> Path:
    """Create and return the first of `NAME`, `NAME-2` and so on that does not exist."""
    for number in itertools.count(1):
        folder = wanted.with_name(f"{wanted.name}-{number}") if number > 1 else wanted
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder
