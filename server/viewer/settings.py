"""Compares runs: gives each a short name, and finds the settings in which they differ."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.redaction import without_secrets
from envlib.storage.dumps import dump_settings
from envlib.storage.history import run_settings
from envlib.storage.run_dir import CONFIG


def short_names(paths: Sequence[Path]) -> list[str]:
    """Name each run by as few of the last parts of its path as tell it from the others."""
    parts = [path.resolve().parts for path in paths]
    names = []
    for path, own in zip(paths, parts, strict=True):
        if parts.count(own) > 1:
            raise DistaffError(f"{path} is given twice. Name each run once")
        count = 1
        while sum(other[-count:] == own[-count:] for other in parts) > 1:
            count += 1
        names.append(str(Path(*own[-count:])))
    return names


def differing_settings(paths: Sequence[Path]) -> dict[str, list[str | None]]:
    """Return each run's value, as text, of every key that differs. It is `None` where a run lacks the key."""
    runs = [dict(_flattened(_settings(path))) for path in paths]
    rows = {key: [run.get(key) for run in runs] for run in runs for key in run}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _settings(path: Path) -> dict[str, Any]:
    if not (file := path / CONFIG).is_file():
        return without_secrets(dump_settings(path)) if path.is_file() else {}
    try:
        config = yaml.safe_load(file.read_bytes())
        envs = without_secrets(config.get("env") or [])
        envs = envs if isinstance(envs, list) else [envs]
        named = envs[0] if len(envs) == 1 else {env.get("name") or n: env for n, env in enumerate(envs)}
        return run_settings(config) | ({"env": named} if named else {})
    except (yaml.YAMLError, AttributeError) as error:
        raise DistaffError(f"{file} is not a valid config: {first_line(error)}") from None


def _flattened(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, default=str)
