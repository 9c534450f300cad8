"""One game of TextArena, with its own random state, and an opponent that plays random legal moves."""

import copy
import itertools
import numbers
import random
import re
from typing import Any

from environments.ready_made.extras import library
from environments.ready_made.global_random import GlobalRandom
from envlib import DistaffError

_NUMBERED_MOVES = [f"[{n}]" for n in range(82)] + [f"[{a} {b}]" for a in range(10) for b in range(10)]


def arena() -> Any:
    return library("textarena", "textarena")


class Game:
    """A game in progress. The library keeps its state in the global `random`, so each game has a copy."""

    def __init__(self, name: str, options: dict[str, Any], players: int, seed: int) -> None:
        self.name, self._random = name, GlobalRandom(seed)
        with self._random.active():
            self._env = arena().make(name, **copy.deepcopy(options))
            if not isinstance(self._env, arena().Wrapper):  # a `-raw` game gives tuples instead of a text
                self._env = arena().wrappers.LLMObservationWrapper(self._env)
            self._env.reset(num_players=players, seed=seed)

    def observe(self) -> tuple[int, str]:
        """Return whose turn it is, and all that this player may see of the game so far."""
        with self._random.active():
            return self._env.get_observation()

    def step(self, action: str) -> bool:
        """Make a move, and return whether the game is over."""
        with self._random.active():
            return bool(self._env.step(action=action)[0])

    def close(self) -> tuple[dict[int, float], dict[int, dict[str, Any]]]:
        """Return the reward and the details of each player."""
        with self._random.active():
            rewards, details = self._env.close()
        if not rewards or not all(isinstance(reward, numbers.Real) for reward in rewards.values()):
            raise ValueError(f"{self.name} ended without a number as its reward: {rewards!r:.200}")
        return rewards, details

    def random_move(self, player: int, observation: str, rng: random.Random) -> str:
        """Return a legal move: one of those in brackets in the observation, or one or two small numbers."""
        game = self._env
        while isinstance(game, arena().Wrapper):
            game = game.env
        moves = list(
            dict.fromkeys(itertools.chain(re.findall(r"\[[^][\n]+\]", observation), _NUMBERED_MOVES))
        )
        rng.shuffle(moves)
        for move in moves:
            trial = copy.deepcopy(game)
            with GlobalRandom(0).active():
                trial.step(move)
            is_refused = getattr(trial.state, "error_count", 0) > getattr(game.state, "error_count", 0)
            if not (is_refused or trial.state.game_info[player]["invalid_move"]):
                return move
        raise DistaffError(
            f"the random opponent found no legal move in {self.name}. Use `self` or a model's URL as "
            "env.opponent and env.eval_opponent"
        )
