import random
import re

import numpy as np
import pytest
import textarena
from fastapi import FastAPI

from environments.textarena import TextArena
from envlib import DistaffError, ScriptedPolicy
from envlib.types.ticket import task_index
from tests.environments.ready_made.support import answering, processed
from tests.support import runner_for, serving

DIRECTIONS = ["up", "down", "left", "right"]
CELLS = [f"{row} {column}" for row in range(8) for column in range(8)]
# Each game's number of players, and moves of which most are legal.
GAMES = {
    "GuessTheNumber-v0": (1, range(1, 21)),
    "2048-v0-ultra-easy": (1, DIRECTIONS),
    "TicTacToe-v0": (2, range(9)),
    "KuhnPoker-v0": (2, ["check", "bet", "call", "fold"]),
    "TowerOfHanoi-v0": (1, ["A B", "A C", "B C", "C B"]),
    "FrozenLake-v0": (1, DIRECTIONS),
    "Mastermind-v0": (1, ["1 2 3 4", "2 3 4 5", "6 5 4 3", "1 3 5 6", "4 1 2 6"]),
    "Sudoku-v0": (1, [f"{cell} 5" for cell in CELLS]),
    "Minesweeper-v0": (1, CELLS),
    "Sokoban-v0": (1, DIRECTIONS),
    "LightsOut-v0": (1, CELLS[:4]),
    "Nim-v0": (2, ["0 1", "1 1", "2 1", "2 2"]),
    "ConnectFour-v0": (2, [f"col {n}" for n in range(7)]),
}
SAMPLE = list(GAMES)[:4]


def move(game, observation):
    return f"I play [{random.Random(observation).choice(GAMES[game][1])}]"


def played_alone(game, seed):
    """The library's own loop, with nothing else in between. Returns the rewards and what each player saw."""
    random.seed(seed)
    np.random.seed(seed)
    env, done, seen = textarena.make(game), False, {}
    env.reset(num_players=GAMES[game][0], seed=seed)
    while not done:
        player, observation = env.get_observation()
        seen.setdefault(player, []).append(observation)
        done, _ = env.step(move(game, observation))
    return env.close()[0], seen


@pytest.mark.parametrize(
    "game", [pytest.param(g, marks=[] if g in SAMPLE else pytest.mark.ready_made) for g in GAMES]
)
async def test_concurrent_games_are_those_of_the_library(game, tiny_folder, tmp_path):
    with answering(tiny_folder, lambda observation: move(game, observation)) as url:
        settings = {"task": game, "size": 50, "total_steps": 2 * GAMES[game][0]}
        groups = await processed(TextArena, url, tmp_path / "d.jsonl", **settings)
    assert len(groups) >= settings["total_steps"]
    for group in groups:
        ticket, _, player = group["key"].partition(".")
        rewards, seen = played_alone(game, task_index("0/textarena", int(ticket), 50))
        player = sorted(seen)[int(player or 0)]
        assert (group["errors"], set(group["scores"])) == ([], {rewards[player]})
        assert [chat[1]["content"] for chat in group["messages"]] == seen[player] * 2


@pytest.mark.parametrize("game", ["TicTacToe-v0-raw", "Nim-v0", "KuhnPoker-v0", "ConnectFour-v0"])
async def test_the_random_opponent_never_forfeits(game):
    env = (await runner_for(TextArena, task=game, eval_tasks=4)).env
    for seed in env.tasks("eval"):
        assert seed not in env.tasks("train")
        policy = ScriptedPolicy("I give up", training=False)
        episode = await env.rollout(seed, policy)
        assert (episode.reward, episode.metrics["invalid_move"]) == (-1, True)
        assert re.search(rf"Player {seed % 2}", policy.prompts[0][1]["content"])


async def test_another_model_can_be_the_opponent():
    app, moves = FastAPI(), iter(["[3]", "[4]"])

    @app.post("/v1/chat/completions")
    def reply():
        return {"choices": [{"message": {"content": next(moves)}, "finish_reason": "stop"}]}

    with serving(app) as url:
        settings = {"opponent": f"{url}/v1", "opponent_model": "m", "prefill": "[", "stop_at_move": True}
        env = (await runner_for(TextArena, task="TicTacToe-v0", **settings)).env
        episode = await env.rollout(0, ScriptedPolicy(["0] or [8]", "1]", "2]"]))
    assert (episode.reward, episode.metrics["turns"]) == (1, 3)


async def test_a_game_without_a_numeric_reward_or_an_end_is_an_error():
    env = (await runner_for(TextArena, task="Countdown-v0")).env
    with pytest.raises(ValueError, match="without a number"):
        await env.rollout(0, ScriptedPolicy("no move"))
    env = (await runner_for(TextArena, task="TicTacToe-v0", max_turns=1)).env
    assert (await env.rollout(0, ScriptedPolicy("[0]"))).error.startswith("UnfinishedGame")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"task": "TicTacToe"}, "closest are: TicTacToe-v0"),
        ({"task": "TwentyQuestions-v0"}, "OpenRouter"),
        ({"task": "Nim-v0", "players": 3}, "has to be 2"),
        ({"task": "Nim-v0", "options": {"heaps": 2}}, "heaps"),
        ({"task": "GuessTheNumber-v0", "opponent": "random"}, "takes no opponent"),
    ],
)
async def test_a_game_that_cannot_be_played_is_refused(settings, words):
    with pytest.raises(DistaffError, match=words):
        await runner_for(TextArena, **settings)


@pytest.mark.parametrize("prefill", ["", "[", "My move: "])
async def test_a_demonstration_is_a_legal_game_with_the_prompts_of_self_play(prefill):
    env = (await runner_for(TextArena, task="Nim-v0-train", prefill=prefill)).env
    chats = await env.demonstration(3)
    replies = [chat[-1]["content"] for chat in chats]
    assert all(reply.startswith(prefill) for reply in replies)
    policy = ScriptedPolicy(reply.removeprefix(prefill) for reply in replies)
    episode = await env.rollout(3, policy)
    assert (sorted(episode.rewards.values()), episode.metrics["invalid_move"]) == ([-1, 1], False)
    assert [prompt[:2] for prompt in policy.prompts] == [chat[:2] for chat in chats]


async def test_a_demonstration_that_does_not_end_is_refused():
    env = (await runner_for(TextArena, task="TicTacToe-v0", max_turns=2)).env
    with pytest.raises(DistaffError, match=r"seed 3 did not end in 2 random moves\. Raise env\.max_turns"):
        await env.demonstration(3)
