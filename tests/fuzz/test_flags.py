"""Configs and command lines. Everything is only parsed: no command starts, and no connection is opened."""

import contextlib
import copy
import functools
import io
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import strategies as st
from pydantic import BaseModel

from distaff import cli as distaff_cli
from environments.longproc import LongProc
from environments.memagent import MemAgent
from envlib import APIServerConfig, DistaffError
from envlib.commands import cli as env_cli
from envlib.config import CONFIG_FORMAT, ApiConfig, RunConfig, ServerConfig
from envlib.config.loading import RECIPES, load_config, parse_value, read_yaml
from tests.fuzz.harness import holds_for
from tests.fuzz.inputs import ODD_VALUES, bent, garbled

YAML_PIECES = [
    *(
        "&a ",
        "*a",
        "<<: *a",
        "? ",
        "- ",
        ": ",
        "\n  ",
        "#",
        "|",
        ">",
        "---\n",
        "%YAML 1.1\n",
        "~",
        "=",
        "yes",
    ),
    *(
        f"!!{tag} "
        for tag in ("int", "float", "bool", "timestamp", "binary", "set", "pairs", "omap", "python/none")
    ),
    *("2025-02-30", "2025-01-01", "0x", "0b_", "1:", ".nan", ".inf", '"\\UFFFFFFFF"', '"\\ud83d"', "[" * 20),
]
ODD_FLAGS = [
    *(json.dumps(value) for value in ODD_VALUES),
    *(value for value in ODD_VALUES if isinstance(value, str)),
    *("--", "-", "nan", "1e9", "1_0", "cuda:1", "vllm", "nccl", "http://[", "'", "0,1", "{a: 1, a: 2}"),
    *(f"[{piece}]" for piece in YAML_PIECES),
    *(f"[{{{piece}: 1}}]" for piece in YAML_PIECES),
]
FOLDER = tempfile.TemporaryDirectory(prefix="distaff-fuzz-")
FILE = Path(FOLDER.name, "run.yaml")


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """An odd value of a secret key would otherwise be redacted from the messages of all later tests."""
    monkeypatch.setattr("envlib.runtime.redaction._secrets", set())


def keys_of(model, prefix=""):
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys_of(field.annotation, f"{prefix}{name}.")


KEYS = [
    *keys_of(RunConfig),
    "env.type",
    "env.0.data",
    "env.1.name",
    "env.chat_template_kwargs.a",
    "openai.api_key",
]
RECIPE_VALUES = st.sampled_from([read_yaml(path) for path in sorted(RECIPES.glob("*.yaml"))])
PLAIN_TEXTS = (st.text(max_size=8) | st.text("=:#.,'\" 1a", max_size=4)).filter(
    lambda text: text not in ("null", "--") and text[:1] not in ("[", "{")
)
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "model": PLAIN_TEXTS,
        "seed": st.integers(0, 2**32 - 1),
        "partial_rollouts": st.booleans(),
        "trainer.learning_rate": st.floats(0, 1),
        "trainer.betas": st.lists(st.floats(0, 0.99), min_size=2, max_size=2),
        "trainer.lora_targets": st.lists(st.text(max_size=4), max_size=2),
        "trainer.compile": st.none() | st.booleans(),
        "wandb.name": PLAIN_TEXTS,
    },
)


def as_flag(value):
    return value if isinstance(value, str) else json.dumps(value)


def load(text, overrides=()):
    FILE.write_bytes(text.encode(errors="surrogatepass"))
    return load_config(str(FILE), overrides)


def assert_survives_saving(config):
    """A run passes its config to its processes as JSON, and saves it as YAML to resume from."""
    values = config.model_dump(mode="json")
    assert RunConfig.model_validate(json.loads(json.dumps(values))).model_dump(mode="json") == values
    text = yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True))
    assert json.dumps(load(text).model_dump(mode="json"), sort_keys=True) == json.dumps(
        values, sort_keys=True
    )


@holds_for(SETTINGS, examples=[{"model": "😀=a: #b", "trainer.lora_targets": ["😀"]}])
def test_flags_yaml_and_json_all_give_the_config_that_python_gives(settings):
    values = {"format": CONFIG_FORMAT}
    for key, value in settings.items():
        section, _, leaf = key.rpartition(".")
        (values.setdefault(section, {}) if section else values)[leaf] = value
    expected = RunConfig.model_validate(values)
    assert load_config(None, [f"{key}={as_flag(value)}" for key, value in settings.items()]) == expected
    assert load(yaml.safe_dump(values)) == load(json.dumps(values)) == expected


def bomb(entry):
    """Each line refers twice to the line before, so the last one stands for 2 ** 40 values."""
    lines = [f"&n{n + 1} " + entry.replace("LAST", f"*n{n}") for n in range(40)]
    return f"[&n0 {{a: 1}}, {', '.join(lines)}]"


REFUSED_VALUES = [
    *(bomb(entry) for entry in ("[LAST, LAST]", "{<<: [LAST, LAST]}", "!!pairs [{a: LAST}, {b: LAST}]")),
    f"[&a {'x' * 5000}, &b [{'*a,' * 100}], [{'*b,' * 100}]]",
    *("[&a [*a]]", "{a: 1, a: 2}", f"[0x{'f' * 5000}]", f"[1{':1' * 2000}]", "[!!binary /w==]"),
]
UNCONVERTIBLE = ["[2025-02-30]", "[!!bool x]", "[!!timestamp x]", "[!!int '']", '["\\UFFFFFFFF"]']


@pytest.mark.parametrize("value", REFUSED_VALUES, ids=lambda value: value[:50])
def test_a_value_that_is_vast_or_ambiguous_is_refused_in_a_file_and_in_a_flag(value):
    with pytest.raises(DistaffError, match=r"run\.yaml"):
        load(f"openai: {{a: {value}}}")
    with pytest.raises(DistaffError, match="flag"):
        parse_value(value)


def damaged_file(values, rng):
    chance = rng.random()
    for _ in range(rng.randint(0, 2) if chance < 0.6 else 0):
        values = bent(values, rng, ["HERE"])
    text = json.dumps(values) if rng.random() < 0.7 else yaml.safe_dump(values)
    text = text.replace('"HERE"', "HERE").replace("HERE", rng.choice([*ODD_FLAGS, *YAML_PIECES]))
    return garbled(text, rng, YAML_PIECES) if chance > 0.5 else text


@holds_for(RECIPE_VALUES, vary=damaged_file, examples=[f"model: {value}" for value in UNCONVERTIBLE], draws=8)
def test_any_file_is_a_config_that_can_be_saved_or_an_error_that_names_the_file(text):
    try:
        config = load(text)
    except DistaffError as error:
        assert str(FILE) in str(error)
    else:
        assert_survives_saving(config)


def odd_value(rng):
    value = rng.choice(ODD_FLAGS if rng.random() < 0.6 else ["1", "2", "true", "0.5", "[1, 2]", "{a: [b]}"])
    return garbled(value, rng, YAML_PIECES) if rng.random() < 0.2 else value


def odd_overrides(start, rng):
    overrides = list(start)
    for _ in range(rng.choice([1, 1, 2, 4])):
        key = rng.choice(KEYS)
        key = garbled(key, rng, [".", ".0", "env.", "a.", "="]) if rng.random() < 0.1 else key
        overrides.append(f"{key}={odd_value(rng)}")
    return overrides


VLLM = ["inference.backend=vllm"]
STARTS = [
    [],
    VLLM,
    [*VLLM, "inference.transfer=nccl", "inference.device=cuda:4"],
    ["env=[{type: a}, {type: b}]"],
]


@holds_for(
    st.sampled_from(STARTS),
    vary=odd_overrides,
    examples=[
        *([f"model={value}"] for value in UNCONVERTIBLE),
        *([f"{key}=1"] for key in (f"env.{'9' * 5000}.data", "openai" + ".a" * 2000)),
        ["format=2"],
        [f"max_restarts={'9' * 2000}"],
        ["model=a\udfffb"],
        ["env.a.\udc80=1"],
        ['env.type=[{"\\ud83d": 1}]'],
        [*STARTS[2], f"inference.tensor_parallel={2**62}"],
        [*VLLM, "inference.vllm_args=[{2025-01-01: 1}]"],
    ],
)
def test_any_overrides_give_a_config_that_can_be_saved_or_an_error(overrides):
    try:
        config = load_config(None, overrides)
    except DistaffError:
        return
    assert_survives_saving(config)


def aliased(sections, rng):
    """A config whose environments inherit from each other, and the one in which to override a key."""
    lines = ["env:", f"- &e0 {{type: a, kwargs: {json.dumps(sections)}}}"]
    for index in range(1, rng.randint(2, 4)):
        parent = f"*e{rng.randrange(index)}"
        lines.append(f"- &e{index} {{<<: {parent}, {rng.choice(['type', 'name'])}: n{index}}}")
    return "\n".join([*lines, rng.choice(["", f"openai: {{<<: *e{index}}}"])]), rng.randint(0, index)


@holds_for(
    st.dictionaries(st.sampled_from("abc"), st.integers()),
    vary=aliased,
    examples=[("env: [&a {type: a, kwargs: {}}, &b {<<: *a, type: b}]\nopenai: {<<: *b}", 0)],
    draws=3,
)
def test_aliases_are_expanded_and_an_override_changes_only_the_entry_that_it_names(case):
    text, index = case
    expected = [copy.deepcopy(entry) for entry in yaml.safe_load(text)["env"]]
    expected[index]["kwargs"]["a"] = "new"
    assert load(text, [f"env.{index}.kwargs.a=new"]).env == expected


class Parsed(Exception):
    """Ends a command line's work where it would build the environment."""


def stop(self, config, servers):
    raise Parsed(config, servers)


ENVS = {cls.name: type(cls.__name__, (cls,), {"__init__": stop}) for cls in (MemAgent, LongProc)}
PARSERS = {}


def parse_env_flags(name, arguments):
    """The environment's config and its servers' configs, or `None` if the command line is refused."""
    build = env_cli._parser

    def parser(*arguments):  # building a parser takes longer than using it
        return PARSERS.get(name) or PARSERS.setdefault(name, build(*arguments))

    # `command` would replace the logging handlers of the whole process.
    with (
        mock.patch.multiple(env_cli, _parser=parser, command=contextlib.nullcontext),
        mock.patch.object(sys, "argv", ["env.py", *arguments]),
        refusals(),
    ):
        try:
            env_cli.run_cli(ENVS[name])
        except Parsed as parsed:
            return parsed.args
    return None


@contextlib.contextmanager
def refusals():
    """Suppress the errors that a command reports as one line, and the output of argparse."""
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        try:
            yield
        except SystemExit as error:
            assert error.code in (0, 2)
        except DistaffError:
            pass
        except OSError as error:
            assert error.errno  # such as a file name that is too long


ENV_SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "group_size": st.integers(2, 2**70),
        "temperature": st.floats(0.01, 9),
        "answer_prefill": PLAIN_TEXTS,
        "blank_memory": st.booleans(),
        "chat_template_kwargs": st.dictionaries(st.text(max_size=3), st.booleans() | st.text(), max_size=2),
    },
)


@holds_for(ENV_SETTINGS)
def test_an_environments_flags_reach_its_config_unchanged(settings):
    flags = [f"--env.{key}={as_flag(value)}" for key, value in settings.items()]
    config, _ = parse_env_flags("memagent", ["process", *flags])
    assert {key: getattr(config, key) for key in settings} == settings


def odd_arguments(start, flags, rng):
    arguments = list(start)
    for _ in range(rng.choice([1, 1, 2, 3])):
        flag, value = rng.choice(flags), odd_value(rng)
        flag = garbled(flag, rng, ["-", ".", "="]) if rng.random() < 0.05 else flag
        if flag == "--set":
            value = rng.choice([value, *odd_overrides([], rng)])
        arguments += rng.choice([[flag, value], [f"{flag}={value}"], [f"{flag}={value}"]])
    return arguments


def odd_env_line(start, rng):
    name, command = start
    flags = [*keys_of(ENVS[name].env_config_cls, "--env."), *keys_of(APIServerConfig, "--openai."), "--seed"]
    entries = [{"type": name, "name": "a", "group_size": 2}, {"type": "other.py", "name": "b"}]
    config = rng.choice([None, None, None, bent({"env": entries, "openai": {"timeout": 1}}, rng)])
    return name, odd_arguments([command], flags, rng), config


@holds_for(
    st.tuples(st.sampled_from(sorted(ENVS)), st.sampled_from(["serve", "process", "evaluate"])),
    vary=odd_env_line,
    examples=[
        ("longproc", ["serve"], {"env": [{"name": 1}, {"name": 2}]}),
        ("longproc", ["serve", "--env.data=--"], None),
        ("longproc", ["serve", "--env.task=\udc80"], None),
    ],
    draws=15,
)
def test_any_flags_of_an_environment_give_settings_that_can_be_saved_or_an_error(case):
    name, arguments, config = case
    if config is not None:
        FILE.write_text(json.dumps(config))
        arguments = [*arguments, "--config", str(FILE)]
    if parsed := parse_env_flags(name, arguments):
        json.dumps(parsed[0].model_dump(mode="json"))


COMMAND_LINES = [
    "run demo",
    "train demo",
    "doctor demo",
    "api",
    "infer --model m",
    "view a",
    "export a b",
    "convert a b --to sft",
    "new a",
]
SECTIONS = {"api": ApiConfig, "view": ApiConfig, "infer": ServerConfig}
distaff_parser = functools.cache(distaff_cli._parser)


def odd_command_line(start, rng):
    commands = distaff_parser()._subparsers._group_actions[0].choices
    flags = [flag for flag in commands[start[0]]._option_string_actions if flag != "-h"]
    return odd_arguments(start, flags + ["--set"] * 3 * ("--set" in flags), rng)


@holds_for(
    st.sampled_from(COMMAND_LINES).map(str.split),
    vary=odd_command_line,
    examples=[
        ["run", "demo", "--set=--"],
        ["api", "--run-dir=--"],
        ["convert", "a", "b", "--to=sft", "--min-reward=nan"],
    ],
    draws=15,
)
def test_any_distaff_command_line_gives_values_of_the_right_types_or_an_error(arguments):
    with refusals():
        args = distaff_parser().parse_args(arguments)
        values = vars(args) | dict(enumerate(vars(args).get("set", [])))
        assert all(value == value and (key == "set" or value != []) for key, value in values.items())
        if args.command in SECTIONS:
            distaff_cli._from_flags(SECTIONS[args.command], args)
        elif "set" in args:
            load_config(None, args.set)
