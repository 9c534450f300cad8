"""The checks that `distaff doctor` runs on sampled groups. Each fault that they report includes its fix."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, Literal

from envlib.env.health import count_causes
from envlib.runtime.errors import first_line
from envlib.runtime.pretrained import encode, render_chat
from envlib.types.episode import NO_LOSS
from envlib.types.group import ScoredDataGroup

MAX_TASKS = 20_000
MAX_GENERATING_SECONDS = 5
MAX_EPISODES = 512
MIN_PAIRS = 20
LENGTH_BIAS_THRESHOLD = 0.95
TOO_LONG = "PromptTooLong:"
_DIRECTIONS = [(1, "longer"), (-1, "shorter")]

Groups = Sequence[ScoredDataGroup]


@dataclass(frozen=True)
class Finding:
    """The result of one check: a row in the report of `distaff doctor`."""

    verdict: Literal["ok", "note", "FAULT"]
    topic: str
    text: str


def tokenizers(env_tokenizer: Any, model_tokenizer: Any) -> Finding:
    """Check that the environment's tokenizer has the same vocabulary as the model's."""
    if env_tokenizer.get_vocab() != model_tokenizer.get_vocab():
        text = "The environment's tokenizer differs from the model's. Remove env.tokenizer_name."
        return Finding("FAULT", "tokenizer", text)
    return Finding("ok", "tokenizer", f"The tokenizers match, with {len(env_tokenizer):,} tokens.")


def chat_template(tokenizer: Any, options: dict[str, Any], end_ids: frozenset[int], used: bool) -> Finding:
    """Check that the chat template keeps every message and ends an assistant turn with an EOS token.

    `used` is false if the episodes ran without a template. A missing template is then only a note.
    """
    topic, question, answer = "chat template", "a question to keep", "a reply to keep"
    if not tokenizer.chat_template:
        advice = "Use an instruction-tuned model, or `policy.complete` with plain prompts."
        return Finding("FAULT" if used else "note", topic, f"The model has no chat template. {advice}")
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    try:
        prompt = render_chat(tokenizer, chat[:1], **options)
        conversation = render_chat(tokenizer, chat, **options | {"add_generation_prompt": False})
    except Exception as error:  # a template is code, and can raise anything
        advice = "Fix the template or env.chat_template_kwargs."
        return Finding("FAULT", topic, f"The template fails: {first_line(error)}. {advice}")
    if question not in prompt or answer not in conversation:
        advice = "Fix chat_template.jinja in the model's folder."
        return Finding("FAULT", topic, f"The template drops messages. {advice}")
    if not end_ids & set(encode(tokenizer, conversation.rpartition(answer)[2])):
        advice = "If completions run on, add the end-of-turn token to eos_token_id in generation_config.json."
        return Finding("note", topic, f"The template does not end a turn with an EOS token. {advice}")
    return Finding("ok", topic, "The template keeps the messages, and ends a turn with an EOS token.")


def held_out(train_tasks: Sequence[Any], eval_tasks: Sequence[Any], custom_hooks: bool) -> Finding:
    """Check that there are held-out tasks, and that none of them is also a training task.

    `custom_hooks` is true if the environment selects tasks itself, so that they cannot be compared here.
    """
    topic = "held-out tasks"
    if custom_hooks:
        text = "The environment selects tasks in its own hooks. Keep training and evaluation apart there."
        return Finding("note", topic, text)
    if not len(eval_tasks):
        text = "There are no held-out tasks to measure progress on. Return some from tasks('eval')."
        return Finding("note", topic, text)
    train_keys, eval_keys = _first_keys(train_tasks), _first_keys(eval_tasks)
    if shared := sorted(set(train_keys) & set(eval_keys)):
        text = f"{len(shared):,} of {len(set(eval_keys)):,} are in both training and evaluation"
        return Finding("FAULT", topic, f"{text}, such as {shared[0]:.80}. Remove them from tasks('train').")
    scope = "training tasks" if len(train_keys) == len(train_tasks) else "first training tasks"
    return Finding("ok", topic, f"None of {len(eval_keys):,} is among the {len(train_keys):,} {scope}.")


def errors(groups: Groups) -> list[Finding]:
    """Return two findings: one for prompts that are too long, and one for all other episode errors."""
    failures = [error for group in groups for error in group.errors if not error.startswith("Skipped:")]
    total = len(failures) + sum(len(group.rewards()) for group in groups)
    longest = max((len(tokens) for group in groups for tokens in group.tokens), default=0)
    prompts = Finding("ok", "prompts", f"All prompts fit. The longest sample has {longest:,} tokens.")
    graders = Finding("ok", "errors", f"No rollout or grader failed in {total} episodes.")
    if too_long := [error for error in failures if error.startswith(TOO_LONG)]:
        text = f"{len(too_long)} of {total} episodes have a prompt that is too long"
        prompts = Finding("FAULT", "prompts", f"{text}: {too_long[0].removeprefix(TOO_LONG).strip()}.")
    if others := [error for error in failures if not error.startswith(TOO_LONG)]:
        text = f"{len(others)} of {total} episodes failed in the rollout or grader ({count_causes(others)})"
        advice = "Fix the error. If a bad completion caused it, give that episode a low reward instead."
        graders = Finding("FAULT", "errors", f"{text}. The first error: {others[0]}. {advice}")
    return [prompts, graders]


def rewards(groups: Groups) -> Finding:
    """Check that rewards vary within groups. A group with equal rewards has zero advantage."""
    scores = [reward for group in groups for reward in group.rewards().values()]
    no_signal = sum(not group.has_signal() for group in groups)
    spread = f"From {min(scores):.3g} to {max(scores):.3g}, mean {fmean(scores):.3g} ± {pstdev(scores):.2g}."
    text = f"{spread} {no_signal} of {len(groups)} groups have no signal, because their rewards are equal."
    if 2 * no_signal <= len(groups):
        return Finding("ok", "rewards", text)
    advice = (
        "Read some completions with `process`. If all fail, give partial credit or use easier tasks. If all "
        "succeed, use harder tasks. A larger env.group_size or env.temperature also helps."
    )
    return Finding("FAULT" if no_signal == len(groups) else "note", "rewards", f"{text} {advice}")


def length_limit(groups: Groups) -> Finding:
    """Check whether most episodes are truncated by the length limit.

    A task may truncate on purpose, so this is a fault only if all truncated episodes get the lowest reward.
    """
    topic = "length limit"
    truncated = [group.rewards()[episode] for group in groups for episode in group.truncated_episodes()]
    scores = [reward for group in groups for reward in group.rewards().values()]
    text = f"{len(truncated)} of {len(scores)} episodes have a truncated completion."
    if 2 * len(truncated) <= len(scores):
        return Finding("ok", topic, text)
    if max(truncated) > min(scores):
        return Finding("note", topic, f"{text} They still earn rewards. If unintended, raise max_tokens.")
    advice = "Raise env.max_tokens or the call's max_tokens, or ask for shorter completions."
    return Finding("FAULT", topic, f"{text} All of those got the lowest reward. {advice}")


def reward_by_length(groups: Groups) -> Finding:
    """Check whether length alone predicts the reward.

    Within one task, the correct answer is often the shorter one. So this is a fault only if length also
    ranks episodes across different tasks.
    """
    topic = "reward and length"
    by_task = [[(group.rewards()[n], lengths) for n, lengths in _lengths(group).items()] for group in groups]
    within = [signs for episodes in by_task for signs in _compare_pairs(episodes)]
    if len(within) < MIN_PAIRS:
        return Finding("note", topic, "Too few rewards differ to tell. Try more --groups.")
    across = _compare_pairs([episode for episodes in by_task for episode in episodes][:MAX_EPISODES])

    def agreement(unit: int, sign: int) -> list[float]:
        return [sum(pair[unit] == sign for pair in pairs) / max(1, len(pairs)) for pairs in (within, across)]

    trends = [(agreement(unit, sign), word) for unit in range(len(within[0])) for sign, word in _DIRECTIONS]
    biased = [trend for trend in trends if min(trend[0]) >= LENGTH_BIAS_THRESHOLD]
    (per_task, pooled), word = max(biased or trends, key=lambda trend: trend[0])
    text = f"Within a task, the {word} episode scores higher in {per_task:.0%} of {len(within)} pairs."
    if per_task < LENGTH_BIAS_THRESHOLD:
        return Finding("ok", topic, text)
    if pooled < LENGTH_BIAS_THRESHOLD:
        return Finding("note", topic, f"{text} The model may learn to exploit length. Read some completions.")
    advice = "The reward follows length alone, and the model would too. Make the grader judge the content."
    return Finding("FAULT", topic, f"{text} {advice}")


def _compare_pairs(episodes: list[tuple[float, list[int]]]) -> list[list[int]]:
    """Compare the lengths of every pair of episodes whose rewards differ.

    For each pair and each unit of length, the result is 1 if the better episode is longer, -1 if it is
    shorter, and 0 for a tie.
    """
    return [
        [(a > b) - (a < b) for a, b in zip(better, worse, strict=True)]
        for (low, worse), (high, better) in itertools.combinations(sorted(episodes), 2)
        if high > low
    ]


def _lengths(group: ScoredDataGroup) -> dict[int, list[int]]:
    """Return each episode's length in trained tokens, characters and words.

    Characters and words are counted in the last message of each of the episode's samples.
    """
    lengths = {episode: [0, 0, 0] for episode in group.rewards()}
    for index, episode in enumerate(group.episode_indices()):
        chat = (group.messages or [])[index : index + 1]
        last = chat[0][-1] if chat and isinstance(chat[0], list) and chat[0] else None
        text = str(last.get("content")) if isinstance(last, dict) else ""
        sample_lengths = sum(label != NO_LOSS for label in group.masks[index]), len(text), len(text.split())
        lengths[episode] = [a + b for a, b in zip(lengths[episode], sample_lengths, strict=True)]
    return lengths


def _first_keys(tasks: Sequence[Any]) -> list[str]:
    """Return the keys of the first tasks, which are fewer if each task is generated on access."""
    deadline = time.process_time() + MAX_GENERATING_SECONDS
    indices = itertools.takewhile(lambda _: time.process_time() < deadline, range(min(len(tasks), MAX_TASKS)))
    return [_task_key(tasks[index]) for index in indices]


def _task_key(task: Any) -> str:
    """Return a key for finding duplicate tasks. Two tasks that differ only in `id` have the same key."""
    fields = task if isinstance(task, dict) else getattr(task, "__dict__", None) or {}
    return repr({key: value for key, value in fields.items() if key != "id"} or task)
