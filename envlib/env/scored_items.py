"""Training sequences that an author builds by hand, in the hooks that are alternatives to `rollout`."""

import difflib
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NotRequired, TypedDict

from envlib.runtime.warn_once import warn_once
from envlib.types.group import DICT_FIELDS, ScoredDataGroup
from envlib.types.group_checks import UNSUPPORTED
from envlib.types.plain import plain_json, plain_metrics

Item = Any
"""Any value that `get_next_item` returns and `collect_trajectory` or `collect_trajectories` receives."""

_REQUIRED = ("tokens", "masks", "scores")
_FILLERS: dict[str, Any] = {"messages": None, "overrides": {}, "truncated": False}
"""The keys that a sequence may lack, and what its group then holds in their place."""
_ALL_OR_NONE = ("inference_logprobs", "ref_logprobs", "versions")
_ITEM_KEYS = (*_REQUIRED, *_FILLERS, *_ALL_OR_NONE, *UNSUPPORTED, *DICT_FIELDS, "temperature")
_READ_KEYS = {
    "overrides": ("temperature", "set_advantage_to_zero"),
    "generation_params": ("temperature",),
    "group_overrides": ("temperature", "group_size"),  # a group of any size is accepted
}


class ScoredDataItem(TypedDict):
    """One scored training sequence, as `collect_trajectory` returns it.

    Attributes:
        tokens: The token ids of the prompt and the completion, unpadded.
        masks: For each token, its id where it is trained, and -100 elsewhere.
        scores: The reward.
        messages: The chat, for people to read.
        inference_logprobs: For each token, the server's log-probability, and 1.0 where it is not trained.
        overrides: May hold `set_advantage_to_zero`, and the `temperature` at which the sequence was sampled.
    """

    tokens: list[int]
    masks: list[int]
    scores: float
    messages: NotRequired[Any]
    inference_logprobs: NotRequired[list[float] | None]
    overrides: NotRequired[dict[str, Any] | None]


def group_of_items(items: Sequence[ScoredDataItem], errors: list[str]) -> ScoredDataGroup:
    """Join the sequences that `collect_trajectory` returned into a group."""
    messages = [item.get("messages") for item in items]
    return ScoredDataGroup(**fields_of_items(items) | {"messages": messages, "errors": errors})


def fields_of_items(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the fields of the group that these sequences form, and warn of each key that is left out."""
    fields: dict[str, Any] = {
        key: [item[key] for item in items if item.get(key) is not None] for key in _REQUIRED
    }
    for key in dict.fromkeys(key for item in items for key in item if key not in _REQUIRED):
        if not (values := [item[key] for item in items if is_filled(item.get(key))]):
            continue
        if key in _FILLERS:
            fields[key] = [item[key] if is_filled(item.get(key)) else copy(_FILLERS[key]) for item in items]
        elif key in DICT_FIELDS:
            fields[key] = {name: value for entries in values for name, value in entries.items()}
        elif key in UNSUPPORTED or (key in _ALL_OR_NONE and len(values) == len(items)):
            fields[key] = values  # the group's check refuses an unsupported field by its name
        elif key in _ALL_OR_NONE:
            warn_once(f"{key} is left out of a group, because only some of its sequences have it")
        elif key != "temperature":
            warn_of_unknown_key(key, "collect_trajectory's result", _ITEM_KEYS)
    # What an item states holds for that item alone, so it must not reach the others through a shared dict.
    stated = list(map(_stated_temperature, items))
    shared = {(item.get(key) or {}).get("temperature") for item in items for key in DICT_FIELDS} - {None}
    if len(set(stated)) > 1 or shared != set(stated) - {None}:
        for key in fields.keys() & DICT_FIELDS:
            fields[key].pop("temperature", None)
        fields["overrides"] = [
            {**(item.get("overrides") or {})} | ({} if value is None else {"temperature": value})
            for item, value in zip(items, stated, strict=True)
        ]
    return fields


def plain_fields(group: Any) -> dict[str, Any]:
    """Return the fields of a hook's group, with its metrics and its free-form values as plain JSON."""
    fields = dict(group)
    fields |= {name: plain_json(fields[name]) for name in fields.keys() & {"messages", "errors", *_READ_KEYS}}
    return fields | ({"metrics": plain_metrics(fields["metrics"])} if fields.get("metrics") else {})


def review_fields(group: ScoredDataGroup) -> None:
    """Warn of whatever a hook has put in a group to no effect."""
    unread = [name for name in ("ref_logprobs", "env_id", "env", "key") if group[name]]
    for name, read in _READ_KEYS.items():
        group[name] = group.get(name)
        dicts = [group[name]] if name in DICT_FIELDS else group[name] or []
        unread += [f"{name}.{key}" for entries in dicts for key in entries or () if key not in read]
    for name in unread:
        warn_once(f"{name} has no effect on Distaff's trainer, although a hook has put it in a group")
    for name in ("messages", "truncated"):
        if group[name] and len(group[name]) != len(group.tokens):
            warn_once(f"a group's {name} cannot be matched to its sequences. Give one entry for each")
            if name == "truncated":
                group.truncated = None  # which costs less than the whole group


def warn_of_unknown_key(key: object, where: str, known: Sequence[str]) -> None:
    """Warn that a key is left out, and suggest the known key that it may be a misspelling of."""
    hint = "".join(f". Did you mean {name!r}?" for name in difflib.get_close_matches(str(key), known, 1, 0.8))
    warn_once(
        f"the key {key!r} of {where} is not a field that is trained on or stored, so it is ignored{hint}"
    )


def is_filled(value: Any) -> bool:
    """Whether a field has a value. Atropos's environments leave unused fields as `None`, `[]` or `{}`."""
    return value is not None and not (isinstance(value, list | dict) and not value)


def _stated_temperature(item: Mapping[str, Any]) -> Any:
    places = item.get("overrides"), item, item.get("generation_params"), item.get("group_overrides")
    return next(
        (place["temperature"] for place in places if place and is_filled(place.get("temperature"))), None
    )
