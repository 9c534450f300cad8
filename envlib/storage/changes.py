"""What a result depends on, and how serious each change of it is when the work is resumed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

from pydantic import BaseModel

from envlib.storage.moves import looks_moved
from envlib.types.split_rule import RULE_VARIABLE, SplitRule

ALLOW_FLAG = "--allow-changes"
LATER_SETTINGS = {
    "env.eval_temperature": 0.0,
    "env.eval_top_p": 1.0,
    "env.shaping": {"weights": {}, "length_penalty": 0.0, "mask_truncated": False},
    "trainer.load_in_4bit": False,
    "trainer.loss": None,
    "trainer.advantage": None,
    "trainer.importance_sampling": "token_truncate",
    "trainer.importance_low": 0.0,
    "trainer.importance_high": 2.0,
    "trainer.turn_discount": 1.0,
    "teacher.model": None,
    "teacher.coef": 1.0,
    "teacher.reward_coef": 1.0,
    "teacher.served": False,
}
"""The settings that the first release did not save, with the values that describe what it did."""

Severity = Literal["free", "reported", "refused", "impossible"]
"""Every change is recorded. `reported` also warns, `refused` needs `ALLOW_FLAG`, and `impossible` cannot be
allowed."""
SettingRule = Callable[[str, Any, Any], Severity]
"""Returns the severity of a changed setting, given its key, its old value and its new value."""
Digests = dict[str, str]


class DataInputs(BaseModel):
    """The fingerprints of an environment's data, from the most certain evidence to the least."""

    sources: Digests = {}
    """What is certainly data: whatever `read_rows` read, and the files of `env.data`."""
    datasets: Digests = {}
    """Hugging Face datasets that the environment holds. Its code may have transformed them."""
    opened: Digests = {}
    """Other files that were read along with the tasks. They may be data, but also caches or settings."""
    named: Digests = {}
    """Files that the settings or the code name. They may be data, but also output."""
    tasks: Digests = {}
    """The tasks of each split. They may differ for no reason other than an unseeded random generator."""
    opaque: list[str] = []
    """The opened files whose rows could change without a change in `tasks`, as when tasks are indices."""
    evaluated: list[str] = []
    """Each task of a predictions file, in order."""


class Inputs(BaseModel):
    """The settings and fingerprints that one process's results depend on. What is unknown is left out."""

    settings: dict[str, Any] = {}
    contents: Digests = {}
    """For each setting that names files, their fingerprint. If it is unchanged, the files have only moved."""
    fingerprints: Digests = {}
    """The weights and the tokenizer, by the names that messages use."""
    split: SplitRule | None = None
    code: Digests = {}
    data: DataInputs | None = None

    def updated(self, new: "Inputs") -> "Inputs":
        """Return `new`, with whatever it leaves out taken from these inputs."""
        data = new.data or self.data
        if data and self.data:
            evaluated = data.evaluated + self.data.evaluated[len(data.evaluated) :]
            data = data.model_copy(update={"evaluated": evaluated})
        return Inputs(
            settings=self.settings | new.settings,
            contents=self.contents | new.contents,
            fingerprints=self.fingerprints | new.fingerprints,
            split=new.split or self.split,
            code=new.code or self.code,
            data=data,
        )


@dataclass(frozen=True)
class Change:
    """One difference between two `Inputs`. `what` is a key or a name, and `text` is for the user."""

    what: str
    was: Any
    now: Any
    severity: Severity
    text: str

    @property
    def spoils(self) -> bool:
        """Whether going on would mix the results of two different experiments."""
        return self.severity in ("refused", "impossible")

    def entry(self) -> dict[str, Any]:
        """Return the change as it is stored, once the work has gone on with it."""
        severity = "allowed" if self.spoils else self.severity
        return {"what": self.what, "was": self.was, "now": self.now, "severity": severity}


def compare(old: Inputs, new: Inputs, rule: SettingRule) -> list[Change]:
    """Return the differences between two `Inputs`.

    A key that only one side has is ignored, unless it is in `LATER_SETTINGS`. It comes from another release
    or another kind of process.
    """
    changes = list(_setting_changes(old, new, rule))
    for name, now in new.fingerprints.items():
        if (was := old.fingerprints.get(name, now)) != now:
            changes.append(Change(name, was, now, "refused", f"{name} changed"))
    if old.split and new.split and old.split != new.split:
        text = f"the rule of the held-out split changed ({RULE_VARIABLE}={old.split} keeps it)"
        changes.append(Change("split", old.split, new.split, "refused", text))
    edits = list(_differences(old.code, new.code)) if old.code and new.code else []
    for name, before, after in edits:
        text = f"the code changed ({name}), so earlier results may not be comparable"
        changes.append(Change(name, before, after, "reported", text))
    if old.data and new.data:
        changes += _data_changes(old.data, new.data, edited=bool(edits))
    return changes


def _setting_changes(old: Inputs, new: Inputs, rule: SettingRule) -> Iterator[Change]:
    saved = LATER_SETTINGS | old.settings if old.settings else {}
    for key, now in new.settings.items():
        if (was := saved.get(key, now)) == now:
            continue
        severity, text = rule(key, was, now), f"{key} was {was!r} and is now {now!r}"
        if severity == "refused" and key in old.contents and key in new.contents:
            severity = "free" if old.contents[key] == new.contents[key] else severity
        elif severity == "refused" and looks_moved(was, now):
            severity, text = "reported", f"{text}, which is taken to be the same files in another place"
        yield Change(key, was, now, severity, text)


def _data_changes(old: DataInputs, new: DataInputs, edited: bool) -> Iterator[Change]:
    """Refuse a change only on evidence that the data itself is different, and report any other."""
    splits = [split for split, now in new.tasks.items() if old.tasks.get(split, now) != now]
    other_tasks = [i for i, (a, b) in enumerate(zip(old.evaluated, new.evaluated, strict=False)) if a != b]
    for kind in ("sources", "datasets", "opened", "named"):
        for name, was, now in _differences(getattr(old, kind), getattr(new, kind)):
            in_both = bool(was and now)  # an edit may well read another file, but cannot rewrite one
            refused = {
                "sources": in_both or not edited,
                "datasets": not edited,
                "opened": (in_both and name in new.opaque) or (bool(splits) and (in_both or not edited)),
                "named": in_both and bool(splits) and not edited,
            }[kind]
            verb = "changed" if in_both else "was added" if now else "is no longer read"
            if refused or kind in ("sources", "datasets"):
                text = f"the data changed ({name}{'' if in_both else f' {verb}'})"
                yield Change(name, was, now, "refused" if refused else "reported", text)
            elif kind == "opened" and in_both:
                text = f"{name} changed, which the environment reads, but its tasks are the same"
                yield Change(name, was, now, "reported", text)
    for split in splits:
        text = f"the tasks of the split '{split}' changed"
        yield Change(f"{split} tasks", old.tasks[split], new.tasks[split], "reported", text)
    for index in other_tasks[:1]:
        text = f"{len(other_tasks)} of the held-out tasks changed"
        yield Change(f"held-out task {index}", old.evaluated[index], new.evaluated[index], "refused", text)


def _differences(old: Digests, new: Digests) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield the name and both digests of each file that changed, came or went. A move is no difference."""
    yield from ((name, old[name], now) for name, now in new.items() if old.get(name, now) != now)
    gone = {name: digest for name, digest in old.items() if name not in new}
    came = {name: digest for name, digest in new.items() if name not in old}
    moved = set(gone.values()) & set(came.values())
    gone = {name: digest for name, digest in gone.items() if digest not in moved}
    by_file_name = {PurePath(name).name: name for name in gone}
    for name, digest in came.items():
        if digest not in moved:
            yield name, gone.pop(by_file_name.get(PurePath(name).name, ""), None), digest
    yield from ((name, digest, None) for name, digest in gone.items())
