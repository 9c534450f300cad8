"""`env.type: verifiers`: an environment of the verifiers library, written for its current or its old API."""

import importlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from environments.ready_made.extras import library, require
from environments.ready_made.remote import disable_default_endpoints
from environments.ready_made.splits import split_tasks
from environments.ready_made.verifiers_current import CurrentApi
from environments.ready_made.verifiers_old import OldApi
from envlib import USER_CODE, BaseEnv, BaseEnvConfig, DistaffError, Episode, Policy, Split


class VerifiersConfig(BaseEnvConfig):
    task: Annotated[str, USER_CODE] = Field(description="An installed environment's id, a module or a file.")
    options: dict[str, Any] = Field(
        {},
        description="In the current API, the library's `env` section, such as `{taskset: {...}}`. In the old "
        "API, the arguments of `load_environment`.",
    )
    size: int = Field(10_000, ge=1, description="The number of tasks to take from an endless taskset.")
    held_out: float = Field(
        0.2, ge=0, le=1, description="The share of tasks that is held out, unless there is an `eval_dataset`."
    )
    allow_remote: bool = Field(False, description="Allow sandboxes and models in a vendor's cloud.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.data:
            raise ValueError("env.data has no effect. The environment loads its own data, with env.options")
        return self


@dataclass(frozen=True)
class Task:
    """The position of one of the library's tasks, and the text that identifies it."""

    id: int
    text: str


class Verifiers(BaseEnv):
    """Run a verifiers environment with the policy as its model. A failure there is an error here."""

    name = "verifiers"
    env_config_cls = VerifiersConfig
    config: VerifiersConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require("verifiers", "verifiers")
        task, folder = self.config.task, Path.cwd()
        if task.endswith(".py"):
            if not (path := Path(task).expanduser().resolve()).is_file():
                raise DistaffError(f"env.task: there is no file '{task}' (looked from {folder})")
            task, folder = path.stem, path.parent
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
            # The library starts a taskset's tool servers with `python -m MODULE`, in another folder.
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(folder)]))
        self.module = task.rpartition("/")[2].partition("@")[0].replace("-", "_")

    # Data.

    async def setup(self) -> None:
        if not self.config.allow_remote:
            disable_default_endpoints()
        try:
            self.api = self._load()
        except DistaffError:
            raise
        except Exception as error:  # the environment's code can raise anything
            detail = " ".join(str(error).split())
            raise DistaffError(
                f"{self.config.task} failed to load: {type(error).__name__}: {detail:.600}"
            ) from None
        self.library_tasks = [*self.api.training, *(self.api.held_out or [])]
        tasks = [Task(index, self.api.text(task)) for index, task in enumerate(self.library_tasks)]
        count = len(self.api.training)
        held_out = None if self.api.held_out is None else tasks[count:]
        self.splits = split_tasks(tasks[:count], held_out, self.config.held_out, lambda task: task.text)
        await self.api.start()

    def _load(self) -> CurrentApi | OldApi:
        config, name = self.config, self.module
        spec = importlib.util.find_spec(name)
        if (
            config.task.endswith(".py")
            and spec
            and Path(str(spec.origin)) != Path(config.task).expanduser().resolve()
        ):
            raise DistaffError(f"{config.task} has the name of the module {spec.origin}. Rename the file")
        has_old_api = hasattr(library("verifiers", "verifiers"), "Rubric")
        try:
            is_old = bool(spec) and hasattr(importlib.import_module(name), "load_environment")
        except (ImportError, AttributeError) as error:
            if has_old_api or "verifiers" not in str(error):
                raise
            is_old = True  # it has imported a name that the installed release no longer has
        if is_old:
            return OldApi(name, config.options, config.allow_remote)
        if has_old_api:
            raise DistaffError(
                f"'{name}' is not a module with `load_environment`. Install that environment, or if it uses "
                "the current API, run: pip install 'verifiers>=0.4,<0.5'"
            )
        return CurrentApi(name, config.options, config.size, config.allow_remote)

    def tasks(self, split: Split) -> list[Task]:
        return self.splits[split]

    # Rollout and reward.

    async def rollout(self, task: Task, policy: Policy) -> Episode:
        return await self.api.rollout(self.library_tasks[task.id], policy)

    async def score_group(self, task: Task, episodes: list[Episode]) -> list[Any]:
        return await self.api.score_group(episodes)


if __name__ == "__main__":
    Verifiers.cli()
