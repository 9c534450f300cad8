"""The command line of an environment's file."""

import argparse
import asyncio
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from envlib.commands import Command
from envlib.commands.evaluate import EVALUATE
from envlib.commands.process import PROCESS
from envlib.commands.score import SCORE
from envlib.commands.serve import SERVE
from envlib.config import APIServerConfig, BaseEnvConfig, RunConfig, Shaping
from envlib.config.environment import code_keys
from envlib.config.loading import assign, find_config, load_config, parse_value, unknown_key, validate
from envlib.config.resume import follow_moves
from envlib.data.holdout import splitting, take_rule_used
from envlib.env.base import BaseEnv
from envlib.env.runner import EnvRunner
from envlib.runtime.arguments import ArgumentParser
from envlib.runtime.errors import DistaffError, command
from envlib.runtime.redaction import is_secret, register_secrets, run_token
from envlib.runtime.user_code.sources import located

# Without a trainer, no server is still starting up, so a missing server should be reported soon.
OFFLINE_WAIT_SECONDS = 15

COMMANDS = {"serve": SERVE, "process": PROCESS, "evaluate": EVALUATE, "score": SCORE}


def run_cli(cls: type[BaseEnv], **extra_commands: Command) -> None:
    """Parse `sys.argv`, build the environment from its config and flags, and run the chosen command.

    `BaseEnv.cli` calls this. Override that method to add commands of the environment's own.

    Args:
        cls: The environment's class.
        **extra_commands: Commands by name, in addition to `serve`, `process`, `evaluate` and `score`.
    """
    with command():
        commands = COMMANDS | extra_commands
        parser = _parser(cls, commands)
        args, rest = parser.parse_known_args()
        if rest:
            _reject_unknown(cls, rest[0].partition("=")[0], parser)
        env_flags, openai_flags = _section_flags(args, "env"), _section_flags(args, "openai")
        seed = [] if args.seed is None else [f"seed={args.seed}"]
        run = load_config(
            args.config, seed, lambda values: cls.adapt_config(follow_moves(args.config, values))
        )
        entry = _config_entry(cls, run, env_flags.get("name"))
        for key in entry.keys() & code_keys(cls.env_config_cls):
            entry[key] = located(entry[key], find_config(args.config).parent)
        timeout = run.wait_timeout if args.command == "serve" else min(run.wait_timeout, OFFLINE_WAIT_SECONDS)
        chosen = commands[args.command]
        keywords = [option.get("dest", name.replace("-", "_")) for name, option in chosen.options.items()]
        options = {name: value for name, value in vars(args).items() if name in keywords}
        with splitting(lambda: run.split_rule):
            runner = EnvRunner(
                cls(*resolve(cls, run, _with_flags(entry, env_flags), openai_flags)), run.seed, timeout
            )
            runner.inputs.split = take_rule_used()  # the tasks may be split on import, or in `__init__`
            asyncio.run(chosen.run(runner, **options))


def resolve(
    cls: type[BaseEnv], run: RunConfig, env: Mapping[str, Any], openai: Mapping[str, Any]
) -> tuple[BaseEnvConfig, list[APIServerConfig]]:
    """Return an environment's config and its servers' configs.

    The values from `config_init` are overridden by what the run's config implies, and then by `env` and
    `openai`.
    """
    config, servers = _default_configs(cls)
    values = _explicit_values(config)
    if run.api_url != RunConfig().api_url or run.api.port:
        values["rollout_server_url"] = run.api_url
    values |= {key: value for key, value in env.items() if key != "type"}
    server = _explicit_values(servers[0]) if servers else {}
    overrides = run.openai | dict(openai)
    # The run's token is sent only to the run's own servers, and never to a separately given address.
    token = {"api_key": key} if (key := run_token()) else {}
    has_servers = run.inference.port or run.inference_urls != RunConfig().inference_urls or run.inference.urls
    if "base_url" in overrides:
        entries = [server]
    elif has_servers:
        entries = [server | token | {"base_url": f"{url}/v1"} for url in run.inference_urls]
    elif "base_url" in server:
        entries = [server, *map(_explicit_values, servers[1:])]
    else:
        entries = [token | server]
    settings = validate(type(config), values, "env.")
    register_secrets(settings)
    return settings, [validate(cls.server_config_cls, entry | overrides, "openai.") for entry in entries]


def _default_configs(cls: type[BaseEnv]) -> tuple[BaseEnvConfig, list[APIServerConfig]]:
    try:
        config, servers = cls.config_init()
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        hint = ". Atropos's keys are in `envlib.atropos`" if problem["type"] == "extra_forbidden" else ""
        key = ".".join(map(str, problem["loc"]))
        raise DistaffError(f"{cls.__name__}.config_init: {key}: {problem['msg']}{hint}") from None
    return config, [servers] if isinstance(servers, APIServerConfig) else list(servers or [])


def _sections(cls: type[BaseEnv]) -> dict[str, type[BaseModel]]:
    return {"env": type(_default_configs(cls)[0]), "openai": cls.server_config_cls}


def _explicit_values(config: BaseModel) -> dict[str, Any]:
    return {key: getattr(config, key) for key in config.model_fields_set}


def _config_entry(cls: type[BaseEnv], run: RunConfig, name: str | None) -> dict[str, Any]:
    """Return this environment's entry in a config that may list several environments."""
    if len(run.env) <= 1:
        return run.env[0] if run.env else {}
    wanted = name or cls.name or cls.__name__.lower()
    names = [str(entry.get("name") or Path(str(entry.get("type"))).stem) for entry in run.env]
    if wanted not in names:
        raise DistaffError(f"the config has several environments. Set --env.name to one: {', '.join(names)}")
    return run.env[names.index(wanted)]


def _parser(cls: type[BaseEnv], commands: Mapping[str, Command]) -> argparse.ArgumentParser:
    parser = ArgumentParser(description=cls.__doc__, allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True)
    sections = _sections(cls)
    for name, subcommand in commands.items():
        summary, usage = subcommand.summary, "%(prog)s [options]"
        sub = subparsers.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        for option, arguments in subcommand.options.items():
            sub.add_argument(f"--{option}", **arguments)
        sub.add_argument("--config", metavar="FILE", help="A YAML file, or a shipped recipe's name.")
        sub.add_argument("--seed", metavar="N", help=RunConfig.model_fields["seed"].description)
        for flag in cls.ignored_flags:
            sub.add_argument(f"--{flag}", metavar="B", help="Ignored.")
        for section, model in sections.items():
            for key, field in _flag_fields(model):
                default = "" if field.default is None or field.is_required() else f" [{field.default}]"
                default = "" if is_secret(key) else default
                text = f"{field.description or ''}{default}".replace("%", "%%")
                sub.add_argument(f"--{section}.{key}", metavar="V", default=argparse.SUPPRESS, help=text)
    return parser


def _flag_fields(model: type[BaseModel]) -> Iterator[tuple[str, FieldInfo]]:
    """Yield the fields of a section, and those of `shaping` under dotted names."""
    for key, field in model.model_fields.items():
        if field.annotation is Shaping:
            yield from ((f"{key}.{name}", inner) for name, inner in Shaping.model_fields.items())
        else:
            yield key, field


def _with_flags(entry: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return an environment's settings from its config, overridden by flags that may have dotted names."""
    values = copy.deepcopy(dict(entry))
    for key, value in flags.items():
        assign(values, key, value)
    return values


def _reject_unknown(cls: type[BaseEnv], flag: str, parser: argparse.ArgumentParser) -> None:
    if not flag.startswith(("--env.", "--openai.")):
        parser.error(f"unknown argument {flag}. Settings are given as --env.KEY VALUE or --openai.KEY VALUE")
    section = flag.removeprefix("--").partition(".")[0]
    raise DistaffError(unknown_key(flag.removeprefix("--"), _sections(cls)[section], f"{section}."))


def _section_flags(args: argparse.Namespace, section: str) -> dict[str, Any]:
    """Return the parsed values of the `--SECTION.KEY` flags, by key."""
    flags = {name: text for name, text in vars(args).items() if name.startswith(f"{section}.")}
    return {name.partition(".")[2]: parse_value(text) for name, text in flags.items()}
