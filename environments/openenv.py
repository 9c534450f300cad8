"""`env.type: openenv`: any OpenEnv server. Observations become messages, and replies become JSON actions."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Self

import httpx
from pydantic import Field, model_validator

from environments.ready_made.extras import require
from environments.ready_made.openenv_session import OpenEnvError, Server, Session
from environments.ready_made.remote import is_loopback
from environments.ready_made.splits import seeds
from envlib import MUTABLE_ON_RESUME, BaseEnv, BaseEnvConfig, DistaffError, Episode, Policy, Split

SYSTEM = "You act in an environment. Reply to each observation with one action, a JSON object of this schema:"
MAX_OBJECT_STARTS = 200


class OpenEnvConfig(BaseEnvConfig):
    url: Annotated[str, MUTABLE_ON_RESUME] = Field(
        pattern=r"^https?://[^\s@/]+(/\S*)?$", description="The server, such as `http://127.0.0.1:8010`."
    )
    options: dict[str, Any] = Field({}, description="Arguments for the server's `reset`, besides `seed`.")
    size: int = Field(100_000, ge=1, le=10**7, description="The number of seeds to train on.")
    max_turns: int = Field(16, ge=1, description="An episode ends after this many replies.")
    system_prompt: str | None = Field(None, description="Default: a request for JSON, with the schema.")
    observation_fields: list[str] = Field([], description="What the model sees. Default: all but `metadata`.")
    invalid_action_reward: float = Field(0.0, description="Added for each reply that is not a valid action.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        require("websockets", "openenv")
        if self.data or "seed" in self.options:
            raise ValueError("the tasks are seeds that Distaff chooses, so give neither env.data nor a seed")
        return self


class InvalidAction(Exception):
    """The model's mistake, which it is told of."""


class OpenEnv(BaseEnv):
    """Act on an OpenEnv server until it is done. The reward is the sum of the steps' rewards."""

    name = "openenv"
    env_config_cls = OpenEnvConfig
    config: OpenEnvConfig

    # Data.

    async def setup(self) -> None:
        url = self.config.url.rstrip("/")
        try:
            async with httpx.AsyncClient(trust_env=not is_loopback(url), timeout=60) as client:
                schema = (await client.get(f"{url}/schema")).raise_for_status().json()["action"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise DistaffError(
                f"no OpenEnv server answers at {url} ({reason}). Start it, or set env.url"
            ) from None
        self.fields = {key: value for key, value in schema.get("properties", {}).items() if key != "metadata"}
        self.environment = Server(url)
        shown = {key: schema[key] for key in ("required", "$defs") if key in schema}
        self.system = f"{SYSTEM}\n{json.dumps({'properties': self.fields} | shown)}"
        if "tool_name" in self.fields:  # the actions are calls of MCP tools
            async with self.environment.episode(self.config.options | {"seed": 0}) as (session, _):
                tools = (await session.call("step", {"type": "list_tools"}))["observation"]["tools"]
            self.system += f"\nThe tools are:\n{json.dumps(tools)}"

    def tasks(self, split: Split) -> range:
        return seeds(split, self.config.size, self.config)

    # Rollout.

    async def rollout(self, task: int, policy: Policy) -> Episode:
        config = self.config
        system = self.system if config.system_prompt is None else config.system_prompt
        chat = [{"role": "system", "content": system}] if system else []
        rewards, invalid, turns = [], 0, 0
        async with self.environment.episode(config.options | {"seed": task}) as (session, result):
            message = self._describe(result["observation"])
            while turns < config.max_turns and not result.get("done"):
                chat.append({"role": "user", "content": message})
                completion = await policy.chat(chat)
                chat.append(completion.message)
                turns += 1
                try:
                    result = await self._step(session, self._action(completion.answer))
                except InvalidAction as error:
                    message, invalid = f"That is not a valid action: {error}", invalid + 1
                    continue
                message = self._describe(result["observation"])
                rewards += [] if result.get("reward") is None else [result["reward"]]
        if result.get("done") and not rewards:
            return Episode(error="NoReward: the server ended the episode without a reward")
        metrics = {"turns": turns, "invalid_actions": invalid, "done": bool(result.get("done"))}
        return Episode(reward=sum(rewards) + invalid * config.invalid_action_reward, metrics=metrics)

    def _describe(self, observation: dict[str, Any]) -> str:
        names = self.config.observation_fields or [name for name in observation if name != "metadata"]
        if missing := [name for name in names if name not in observation]:
            raise DistaffError(f"the observation has no '{missing[0]}'. It has: {', '.join(observation)}")
        shown = {name: observation[name] for name in names} or observation
        values = list(shown.values())
        is_text = len(values) == 1 and isinstance(values[0], str)
        return values[0] if is_text else json.dumps(shown, ensure_ascii=False)

    def _action(self, reply: str) -> dict[str, Any]:
        """Return a reply's last JSON object. If an action has one field, the reply may be its bare value."""
        action, end = None, 0
        for start in list(re.finditer(r"\{\s*[\"}]", reply))[:MAX_OBJECT_STARTS]:
            if start.start() >= end:
                with suppress(ValueError, RecursionError):
                    action, end = json.JSONDecoder().raw_decode(reply, start.start())
        if len(self.fields) == 1 and (name := next(iter(self.fields))) not in (action or {}):
            return {name: reply}
        if action is None:
            raise InvalidAction("it has no JSON object")
        action.pop("metadata", None)  # that is for the server's caller, and not for the model to set
        return {"type": "call_tool"} | action if "tool_name" in self.fields else action

    async def _step(self, session: Session, action: dict[str, Any]) -> dict[str, Any]:
        try:
            result = await session.call("step", action)
        except OpenEnvError as error:
            # The server reports a fault in its own observation with the same code, but about other fields.
            about = {item["loc"][0] for item in error.problems if item["loc"]}
            if error.code == "VALIDATION_ERROR" and about <= {*self.fields, *action}:
                raise InvalidAction(str(error).partition("; ")[2]) from None
            raise
        failure = result["observation"].get("error") if "tool_name" in self.fields else None
        if isinstance(failure, dict) and failure.get("error_type") in ("transport_error", "timeout"):
            raise OpenEnvError({"code": failure["error_type"], "message": failure.get("message")})
        return result


if __name__ == "__main__":
    OpenEnv.cli()
