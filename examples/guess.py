"""Guess a digit in three turns, each with its own reward. Train with `distaff run examples/guess.yaml`."""

from envlib import BaseEnv, Episode, Policy, Split


class Guess(BaseEnv):
    """Finding the digit earns 1. A turn that wastes its guess on an excluded digit is penalized by itself."""

    def tasks(self, split: Split) -> list[int]:
        return [2, 5, 8] if split == "eval" else [1, 3, 4, 6, 7, 9]

    async def rollout(self, task: int, policy: Policy) -> Episode:
        chat = [{"role": "user", "content": "Guess my digit, from 1 to 9."}]
        possible, penalties = set("123456789"), []
        for _ in range(3):
            guess = await policy.chat(chat, prefill="I guess ", max_tokens=1)
            penalties.append(0.0 if guess.text in possible else -0.2)
            if guess.text == str(task):
                break
            higher = guess.text < str(task)
            possible = {digit for digit in possible if digit != guess.text and (guess.text < digit) == higher}
            chat += [guess.message, {"role": "user", "content": "Higher." if higher else "Lower."}]
        return Episode(reward=float(guess.text == str(task)), turn_rewards=penalties)


if __name__ == "__main__":
    Guess.cli()
