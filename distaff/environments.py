"""Resolves a config's `env` entries to environment classes and their validated settings."""

import importlib
import pkgutil
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import environments
from envlib.commands.cli import resolve
from envlib.config import APIServerConfig, BaseEnvConfig, RunConfig
from envlib.config.environment import code_keys
from envlib.config.loading import find_config, load_config
from envlib.config.resume import follow_moves
from envlib.env.base import BaseEnv
from envlib.env.runner import env_name
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.user_code.sources import FILE_SUFFIXES, import_source, located


@dataclass(frozen=True)
class Environment:
    """An environment class with the settings to construct it. `spec` is the config's `env.type`."""

    spec: str
    cls: type[BaseEnv]
    config: BaseEnvConfig
    servers: list[APIServerConfig]


def load_with_env_files(name: str, overrides: list[str]) -> RunConfig:
    """Load a config, and make the paths of the files that hold its code absolute.

    A file is looked for next to the config first, and then in the working directory.
    """
    config = load_config(name, overrides, partial(follow_moves, name))
    return with_located_files(config, find_config(name).parent)


def with_located_files(config: RunConfig, folder: Path) -> RunConfig:
    """Make the paths of a config's code absolute. They are relative to `folder` or the working directory."""
    for entry in config.env:
        if isinstance(spec := entry.get("type"), str):
            keys = code_keys(_find_class(spec).env_config_cls) if spec.lower() in _shipped_names() else []
            entry.update({key: located(entry[key], folder) for key in ["type", *keys] if key in entry})
    for key, path in config.trainer.user_functions().items():
        setattr(config.trainer, key, located(path, folder))
    return config


def resolve_environments(run: RunConfig) -> dict[str, Environment]:
    """Return the run's environments by name, configured to use the run's own servers."""
    if not run.env:
        raise DistaffError("the config has no environment. Add one, such as `env: {type: memagent}`")
    openai = {key: value for key, value in run.openai.items() if key != "base_url"}
    without_base_url = run.model_copy(update={"openai": openai})
    envs = {}
    for entry in run.env:
        if not isinstance(entry.get("type"), str):
            raise DistaffError(f"env.type must be {_valid_types()}")
        cls = _find_class(entry["type"])
        settings = {"tokenizer_name": run.model} | entry | {"rollout_server_url": run.api_url}
        config, servers = resolve(cls, without_base_url, settings, {"model_name": None})
        if (name := env_name(cls, config)) in envs:
            raise DistaffError(f"two environments are called '{name}'. Give each its own env.name")
        envs[name] = Environment(entry["type"], cls, config, servers)
    return envs


def _shipped_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(environments.__path__) if not module.ispkg]


def _valid_types() -> str:
    return f"a .py file, a module, or one of: {', '.join(_shipped_names())}"


def _find_class(spec: str) -> type[BaseEnv]:
    """Import the class that `SOURCE[:CLASS]` names. `CLASS` is optional if the source defines only one."""
    source, _, class_name = spec.partition(":")
    module = _import(source)
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type)
        and issubclass(value, BaseEnv)
        and not value.__module__.startswith("envlib.")
    }
    defined_here = [name for name, cls in classes.items() if cls.__module__ == module.__name__]
    if not class_name and len(defined_here) == 1:
        class_name = defined_here[0]
    if class_name not in classes:
        hint = f"Write {source}:CLASS, with one of: {', '.join(classes)}" if classes else "It has none"
        raise DistaffError(f"env.type '{spec}' does not select one subclass of BaseEnv. {hint}")
    return classes[class_name]


def _import(source: str) -> ModuleType:
    if source.endswith(FILE_SUFFIXES) and not Path(source).is_file():
        raise DistaffError(f"env.type: there is no file '{source}' (looked from {Path.cwd()})")
    try:
        if source.lower() in _shipped_names():
            return importlib.import_module(f"environments.{source.lower()}")
        return import_source(source, "distaff_env_")
    except Exception as error:  # the author's code can raise anything
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise DistaffError(f"env.type '{source}' is not {_valid_types()}") from None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise DistaffError(
            f"{source} failed to import: {type(error).__name__}: {first_line(error)}{location}"
        ) from None
