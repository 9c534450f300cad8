"""Giving each episode its own copy of a task, so that no episode sees another's changes."""

import copy
import dataclasses
import gc
import logging
import sys
from collections import deque
from collections.abc import Mapping
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from envlib.data.spool import Spooled

log = logging.getLogger("distaff")

T = TypeVar("T")

_SCALARS = frozenset({NoneType, bool, int, float, complex, str, bytes, Spooled})
_CONSTANTS = (type, ModuleType, FunctionType, BuiltinFunctionType, partial, logging.Logger)
_RECORDS = (Mapping, list, tuple, set, frozenset, deque, SimpleNamespace, BaseModel, MethodType)
# Python can copy these, but a copy of a semaphore limits nothing, and a copy of a model is far too large.
_RESOURCE_MODULES = ("asyncio.", "torch.nn.", "transformers.", "tokenizers.")


class TaskCopier:
    """Makes deep copies of one environment's tasks.

    Data is copied, and these parts of a task stay shared:

    - Functions, classes, `Spooled` texts and read-only arrays.
    - The environment, and the objects that are its attributes, except containers and dataclasses.
    - Resources, such as a lock, an open file or a model, and any object that holds one, such as a client. The
      task itself, a container or a dataclass is still copied around its resources.
    - An object that is compared by identity, and is a key in one of the environment's dicts or sets.

    The last two cause one warning for each type. A class decides for itself by defining `__deepcopy__`.
    """

    def __init__(self, env: object) -> None:
        self._env = env
        self._warned: set[str] = set()

    def __call__(self, task: T) -> T:
        if type(task) in _SCALARS:
            return task
        try:
            plan = _CopyPlan(self._env, task)
            result, shared = copy.deepcopy(task, plan.memo), plan.shared
        except Exception as error:  # copying runs the code of the task's classes
            result, shared = task, [f"whole {type(task).__name__}, as copying raises {type(error).__name__}"]
        for part in set(shared) - self._warned:
            self._warned.add(part)
            log.warning(
                "the episodes of a task share its %s, so each sees the others' changes to it. If an episode "
                "needs its own, create it in `rollout`",
                part,
            )
        return result


class _CopyPlan:
    """Walks a task, and fills in the memo that tells `copy.deepcopy` which objects not to copy itself."""

    def __init__(self, env: object, task: object) -> None:
        self.memo: dict[int, Any] = {id(env): env}
        self.shared: list[str] = []
        """The types of the parts that the author may not expect to be shared."""
        self._env, self._task = env, task
        self._visited = {id(env): False}
        self._visit(task)

    def _visit(self, value: Any) -> bool:
        """Plan the copy of a value once, and return whether it is or holds a resource."""
        if type(value) in _SCALARS:
            self.memo[id(value)] = value
            return False
        if id(value) not in self._visited:
            self._visited[id(value)] = False  # ends a cycle
            self._visited[id(value)] = self._plan(value)
        return self._visited[id(value)]

    def _plan(self, value: Any) -> bool:
        if type(value) in (list, tuple, set, dict) and _is_flat(value):
            self.memo[id(value)] = copy.copy(value)  # for token ids, many times faster than `deepcopy`
            return False
        record = isinstance(value, _RECORDS) or dataclasses.is_dataclass(value)
        if _is_constant(value) or (not record and value is not self._task and id(value) in self._attributes):
            self.memo[id(value)] = value
            return False
        if hasattr(type(value), "__deepcopy__") and not isinstance(value, BaseModel):
            return False  # the class decides. Pydantic's method only passes the memo on to the fields
        hasher: object = type(value).__hash__
        if hasher is object.__hash__ and any(value in table for table in self._tables):
            self._share(value)
            return False
        if not _is_resource(value, record):
            parts, known = gc.get_referents(value), len(self.shared)
            if record or value is self._task:
                return sum(map(self._visit, parts)) > 0  # `any` would skip the remaining parts
            if not any(map(self._visit, parts)):
                return False
            del self.shared[known:]  # name the client, and not the lock inside it
        self._share(value)
        return True

    def _share(self, value: object) -> None:
        self.memo[id(value)] = value
        self.shared.append(type(value).__name__)

    @cached_property
    def _attributes(self) -> set[int]:
        return set(map(id, vars(self._env).values()))

    @cached_property
    def _tables(self) -> list[Any]:
        """The dicts and sets of the environment, its class and its file, in which a copy would be missing."""
        owners = self._env, type(self._env), sys.modules.get(type(self._env).__module__)
        values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        return [value for value in values if isinstance(value, dict | set | frozenset)]


def _is_flat(container: Any) -> bool:
    values = container.values() if isinstance(container, dict) else ()
    return _SCALARS.issuperset(map(type, container)) and _SCALARS.issuperset(map(type, values))


def _is_constant(value: object) -> bool:
    """Whether a copy could only do harm. A bare `object()` is a sentinel, which is compared with `is`."""
    read_only = isinstance(value, np.ndarray) and not value.flags.writeable
    return read_only or isinstance(value, _CONSTANTS) or type(value) is object


def _is_resource(value: object, record: bool) -> bool:
    if not record and any(f"{cls.__module__}.".startswith(_RESOURCE_MODULES) for cls in type(value).__mro__):
        return True
    try:
        value.__reduce_ex__(4)  # how `deepcopy` takes an object apart
    except Exception:
        return True
    return False
