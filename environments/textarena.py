"""`env.type: textarena`: TextArena's games, for one player or in self-play."""

import difflib
import importlib.util
import random
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, SecretStr, model_validator

from environments.common.demonstrations import DEMONSTRATE, Chat, answered
from environments.ready_made.extras import require
from environments.ready_made.games import Game, arena
from environments.ready_made.splits import seeds
from envlib import BaseEnv, BaseEnvConfig, DistaffError, Episode, Judge, Policy, Split, run_cli

Opponent = Annotated[str, Field(pattern=r"^(self|random|https?://\S+)$")]
SYSTEM = "You are playing a game. Read its rules and its state, and reply with your move in square brackets."
MAX_PLAYERS = 15


class TextArenaConfig(BaseEnvConfig):
    task: str = Field(description="A game's id, such as `TicTacToe-v0`.")
    options: dict[str, Any] = Field({}, description="Arguments for the game, such as `{max_number: 10}`.")
    players: int | None = Field(None, ge=1, description="Default: the fewest that the game takes.")
    size: int = Field(100_000, ge=1, le=10**7, description="The number of seeds to train on.")
    max_turns: int = Field(1000, ge=1, description="A game that is not over after these moves is an error.")
    system_prompt: str | None = Field(None, description="Default: a request for a move in square brackets.")
    prefill: str = Field("", description="Text that begins each reply, such as `[`.")
    stop_at_move: bool = Field(False, description="End each reply at its first `]`.")
    opponent: Opponent = Field(
        "self", description="The other players in training: `self`, `random`, or a model's OpenAI base URL."
    )
    eval_opponent: Opponent = Field("random", description="The other players in evaluation.")
    opponent_model: str | None = Field(None, description="The name of the model at an opponent's URL.")
    opponent_api_key: SecretStr | None = Field(None, description="That URL's key. Never saved or logged.")
    allow_remote: bool = Field(False, description="Allow a game whose referee is a model on OpenRouter.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        require("textarena", "textarena")
        if self.data:
            raise ValueError("env.data has no effect, because the game makes the tasks")
        if any("://" in name for name in (self.opponent, self.eval_opponent)) != bool(self.opponent_model):
            raise ValueError("an opponent's URL and env.opponent_model must be given together")
        return self


class TextArena(BaseEnv):
    """Play a game to its end. Each player's reward is the one that TextArena gives."""

    name = "textarena"
    env_config_cls = TextArenaConfig
    config: TextArenaConfig

    # Data.

    async def setup(self) -> None:
        config, games = self.config, arena().envs.registration.ENV_REGISTRY
        if config.task not in games:
            close = ", ".join(difflib.get_close_matches(config.task, games, cutoff=0.3))
            raise DistaffError(f"env.task: TextArena has no game '{config.task}'. The closest are: {close}")
        if not config.allow_remote and _calls_openrouter(games[config.task].entry_point):
            raise DistaffError(
                f"{config.task} sends each game to OpenRouter. Set env.allow_remote to allow it"
            )
        self.players = self._count_players()
        if self.players == 1 and (config.opponent, config.eval_opponent) != ("self", "random"):
            raise DistaffError(f"{config.task} has one player, so it takes no opponent")
        key = config.opponent_api_key.get_secret_value() if config.opponent_api_key else None
        urls = [name for name in (config.opponent, config.eval_opponent) if "://" in name]
        self.models = {url: Judge(url, str(config.opponent_model), key) for url in urls}

    def _count_players(self) -> int:
        config, refusals = self.config, list[Exception]()
        for players in [config.players] if config.players else range(1, MAX_PLAYERS + 1):
            try:
                Game(config.task, config.options, players, seed=0)
                return players
            except (AssertionError, ValueError) as error:  # how a game refuses a number of players
                refusals.append(error)
            except Exception as error:  # such as an unknown option, or a missing word list
                refusals.insert(0, error)
                break
        detail = " ".join(str(refusals[0]).replace("*", "").split())
        raise DistaffError(f"{config.task} does not start: {type(refusals[0]).__name__}: {detail:.300}")

    def tasks(self, split: Split) -> range:
        return seeds(split, self.config.size, self.config)

    # Rollout.

    async def rollout(self, task: int, policy: Policy) -> Episode:
        config = self.config
        opponent = config.opponent if policy.training else config.eval_opponent
        seats = {task % self.players: policy}
        if self.players > 1 and opponent == "self":
            seats = {player: policy.agent(f"player_{player}") for player in range(self.players)}
        game, rng = Game(config.task, config.options, self.players, task), random.Random(task)
        turns: Counter[int] = Counter()
        for _ in range(config.max_turns):
            player, observation = game.observe()
            turns[player] += 1
            if player in seats:
                move = await self._move(seats[player], observation)
            elif opponent == "random":
                move = game.random_move(player, observation, rng)
            else:
                move = await self.models[opponent].ask(self._chat(observation))
            if game.step(move):
                break
        else:
            return Episode(error=f"UnfinishedGame: it went on after env.max_turns ({config.max_turns}) moves")
        rewards, details = game.close()
        metrics = {
            "turns": sum(turns[player] for player in seats),
            "invalid_move": any(details[player].get("invalid_move") for player in seats),
        }
        if len(seats) == 1:
            return Episode(reward=rewards[task % self.players], metrics=metrics)
        return Episode(rewards={f"player_{player}": rewards[player] for player in seats}, metrics=metrics)

    def _chat(self, observation: str) -> list[dict[str, str]]:
        """An observation has the game's whole history, so each turn is a chat of its own."""
        system = SYSTEM if self.config.system_prompt is None else self.config.system_prompt
        chat = [{"role": "system", "content": system}] if system else []
        return [*chat, {"role": "user", "content": observation}]

    async def _move(self, policy: Policy, observation: str) -> str:
        stop = ["]"] if self.config.stop_at_move else []
        completion = await policy.chat(self._chat(observation), prefill=self.config.prefill, stop=stop)
        is_open = bool(stop) and completion.finish_reason == "stop" and "[" in completion.answer
        return completion.answer + "]" * is_open

    # Demonstrations.

    async def demonstration(self, task: int) -> list[Chat]:
        """Play random legal moves in every seat, which teaches the rules and no strategy."""
        config, chats = self.config, []
        game, rng = Game(config.task, config.options, self.players, task), random.Random(task)
        for _ in range(config.max_turns):
            player, observation = game.observe()
            move = game.random_move(player, observation, rng)
            opening = "" if move.startswith(config.prefill) else config.prefill
            chats.append(answered(self._chat(observation), opening + move))
            if game.step(move):
                return chats
        raise DistaffError(
            f"the game of seed {task} did not end in {config.max_turns} random moves. Raise env.max_turns"
        )

    @classmethod
    def cli(cls) -> None:
        run_cli(cls, demonstrate=DEMONSTRATE)


def _calls_openrouter(entry_point: Any) -> bool:
    module = entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:  # starting the game reports this
        return False
    return bool(spec and spec.origin and b"OpenRouter" in Path(spec.origin).read_bytes())


if __name__ == "__main__":
    TextArena.cli()
