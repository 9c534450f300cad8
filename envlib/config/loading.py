"""Loads YAML files and command-line overrides into validated config objects."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from envlib.config import CONFIG_FORMAT, RunConfig
from envlib.runtime.errors import DistaffError
from envlib.runtime.redaction import is_secret, register_secrets
from envlib.runtime.unicode_text import SURROGATE
from envlib.storage.files import read_text

RECIPES = Path(__file__).resolve().parents[2] / "configs"
MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000
MAX_CHARACTERS = 16 * MAX_BYTES
MAX_DIGITS = 1000
"""The limit for integers in YAML's other bases, such as `0xff` and `1:30`. Python limits decimal ones."""
_DECIMAL = re.compile("-?[1-9][0-9]*")

Model = TypeVar("Model", bound=BaseModel)


def find_config(name: str) -> Path:
    """Return the path of a config, given a file path or the name of a shipped recipe."""
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    if Path(name).is_file():
        return Path(name)
    if name in recipes:
        return recipes[name]
    raise DistaffError(f"there is no config file or recipe '{name}'. The recipes are: {', '.join(recipes)}")


def load_config(
    name: str | None,
    overrides: Iterable[str] = (),
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> RunConfig:
    """Read the config `name`, if there is one, and apply `KEY=VALUE` overrides to it.

    `adapt` transforms the file's values before the overrides are applied.
    """
    values = adapt(read_yaml(find_config(name))) if name else {}
    _check_format(values.get("format"), name)  # before validation, which would refuse a newer format's keys
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise DistaffError(f"--set takes KEY=VALUE, such as trainer.steps=10, but got '{override}'")
        assign(values, key.strip(), parse_value(text))
    return config_of(values, name)


def config_of(values: Mapping[str, Any], name: str | None) -> RunConfig:
    """Validate the values of a whole config. `name` is their source, for messages."""
    config = validate(RunConfig, values, source=name)
    _check_format(config.format, name)
    return config


def _check_format(stated: object, name: str | None) -> None:
    if isinstance(stated, int) and stated > CONFIG_FORMAT:
        source = name or "the config"
        raise DistaffError(f"{source} has format {stated}, which is too new to read. Upgrade Distaff")


def parse_value(text: str) -> Any:
    """Parse an override's value. Lists, maps and null are YAML; all else stays text until validation."""
    if text == "null" or text.startswith(("[", "{")):
        try:
            return _parse_yaml(text)
        except _Refused as error:
            raise DistaffError(f"the value of a flag is not valid: {error.problem}") from None
        except _YAML_ERRORS:
            pass  # The text only looks like YAML. If the key needs a list, validation reports that.
    return text


def validate(
    cls: type[Model], values: Mapping[str, Any], prefix: str = "", source: str | None = None
) -> Model:
    """Build a config section, or raise one error that names every invalid key.

    In the message, `prefix` goes before each key and `source` names the file.
    """
    register_secrets(values)
    try:
        return cls.model_validate(values)
    except UnicodeEncodeError as error:  # pydantic cannot report a message that quotes a lone surrogate
        problem_text = f"a value is not UTF-8 text: {error.object!a:.200}"
        raise DistaffError(f"{source}: {problem_text}" if source else problem_text) from None
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = prefix + ".".join(str(part) for part in problem["loc"])
            if problem["type"] == "extra_forbidden":
                problems.append(unknown_key(key, cls, prefix))
            elif problem["type"] in ("value_error", "missing"):
                reason = problem["msg"].removeprefix("Value error, ")
                problems.append(f"{key.rstrip('.')}: {reason}" if problem["loc"] or not prefix else reason)
            else:
                actual = "" if "key" in key or is_secret(key) else f", but is {problem['input']!r:.60}"
                problems.append(f"{key}: {problem['msg'].replace('Input should', 'should')}{actual}")
        raise DistaffError((f"{source}: " if source else "") + "; ".join(problems)) from None


def unknown_key(key: str, cls: type[BaseModel], prefix: str) -> str:
    """Return the error message for an unknown key, with the closest known key as a suggestion."""
    return f"unknown key '{key}'{_suggestion(key, list(_dotted_keys(cls, prefix)))}"


def _dotted_keys(cls: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yield the dotted name of every key in a section and its subsections."""
    for name, field in cls.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _dotted_keys(field.annotation, f"{prefix}{name}.")


def _suggestion(key: str, known_keys: list[str]) -> str:
    section, _, leaf = key.lower().rpartition(".")
    # A key in the wrong section is as common as a misspelt key, so compare only the last part of each name.
    # If several sections have a key of that name, prefer the section that the user wrote.
    own_section_last = sorted(known_keys, key=lambda name: name.startswith(section))
    leaves = {name.rpartition(".")[2]: name for name in own_section_last}
    if matches := difflib.get_close_matches(leaf, leaves, n=1):
        return f" (did you mean '{leaves[matches[0]]}'?)"
    siblings = [name.rpartition(".")[2] for name in known_keys if name.rpartition(".")[0] == section]
    return f" (the keys there are: {', '.join(siblings)})"


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key such as `env.0.data` in nested dicts and lists."""
    node: Any = values
    *parents, leaf = key.split(".")
    if SURROGATE.search(key):
        raise DistaffError(f"--set {key!a}: the key is not UTF-8 text")
    if len(parents) >= MAX_DEPTH:
        raise DistaffError(f"--set {key:.200}: a key may be nested {MAX_DEPTH} deep at most")
    for part in parents:
        entries = node if isinstance(node, list) else [node]  # a single environment need not be in a list
        if re.fullmatch(r"\d{1,9}", part):
            if int(part) >= len(entries):
                raise DistaffError(f"--set {key}: the entries are numbered from 0 to {len(entries) - 1}")
            node = entries[int(part)]
        else:
            node = _as_map(node, key).setdefault(part, {})
    _as_map(node, key)[leaf] = value


def _as_map(node: Any, key: str) -> dict[str, Any]:
    if isinstance(node, list):
        if not node:
            node.append({})
        if len(node) != 1:
            raise DistaffError(
                f"--set {key}: pick one of the {len(node)} entries by number, as in env.0.data"
            )
        node = node[0]
    if not isinstance(node, dict):
        raise DistaffError(f"--set {key}: the part before the last dot is a value, not a section")
    return node


class _Refused(yaml.MarkedYAMLError):
    """The text is YAML, but breaks one of the rules of `_check_nodes`."""


# PyYAML raises Python's own errors for a scalar that it cannot convert, such as the date 2025-02-30.
_YAML_ERRORS = (
    yaml.YAMLError,
    RecursionError,
    ValueError,
    LookupError,
    AttributeError,
    TypeError,
    OverflowError,
)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a config file into a dict, with errors that name the file and the line."""
    try:
        values = _parse_yaml(read_text(path, MAX_BYTES))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DistaffError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except _YAML_ERRORS as error:
        raise DistaffError(f"{path}: not valid YAML: {error!s:.200}") from None
    if not isinstance(values, dict):
        raise DistaffError(f"{path}: the file must be a map of keys, such as 'model: NAME'")
    # A section whose keys are all commented out is parsed as null.
    return {key: value for key, value in values.items() if value is not None}


def _parse_yaml(text: str) -> Any:
    loader = yaml.SafeLoader(text)
    if (root := loader.get_single_node()) is None:
        return None
    _check_nodes(root)
    return _expanded(loader.construct_document(root))


def _expanded(value: Any) -> Any:
    """Return a copy in which aliases share no object, so that an override changes only its own key."""
    if isinstance(value, dict):
        return {_expanded(key): _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    if isinstance(value, str):  # JSON escapes an emoji as a surrogate pair, which PyYAML leaves in two halves
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return value


def _check_nodes(root: yaml.Node) -> None:
    """Refuse a repeated key, of which PyYAML would silently keep the last value, and limit the size.

    The size is checked before values are built, because aliases let a small text expand without bound.
    """
    stack, values, characters = [(root, 0)], 1, 0
    while stack:
        node, depth = stack.pop()
        children: list[yaml.Node] = []
        if isinstance(node, yaml.MappingNode):
            keys = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(None, None, "a key cannot be a list or a map", key.start_mark)
                if key.value in keys:
                    raise _Refused(None, None, f"'{key.value}' is set twice", key.start_mark)
                if SURROGATE.search(_expanded(key.value)):
                    raise _Refused(None, None, f"the key {key.value!a} is not valid Unicode", key.start_mark)
                keys.add(key.value)
                children += [key, value]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        elif node.tag.endswith(":binary"):
            raise _Refused(None, None, "a config cannot hold binary data", node.start_mark)
        elif (
            node.tag.endswith(":int") and len(node.value) > MAX_DIGITS and not _DECIMAL.fullmatch(node.value)
        ):
            raise _Refused(None, None, "this number is too long. If it is text, quote it", node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        else:
            values += len(node.value)
        if values > MAX_VALUES or depth > MAX_DEPTH or characters > MAX_CHARACTERS:
            limits = (
                f"{MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters, nested {MAX_DEPTH} deep at most"
            )
            raise _Refused(None, None, f"a config may hold {limits}")
        stack += [(child, depth + 1) for child in children]
