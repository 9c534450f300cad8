"""`env.skip_epochs`, and the groups that a teacher keeps."""

import pytest

from envlib import BaseEnv, DistaffError
from envlib.types.protocol import EnvInfo, TaskSkipping
from envlib.types.ticket import task_index
from server.rollouts.ledger import Ledger
from tests.server.rollouts.test_ledger import answer, keys, opened, serialized, trainer
from tests.support import runner_for
from tests.toy_env import Toy

RULE = TaskSkipping(seed="0/toy", tasks=6, epochs=2)
ALWAYS, NEVER, FAILING = 0, 1, 2


def rewards_of(task):
    return {ALWAYS: [1, 1], NEVER: [0, 0], FAILING: [1]}.get(task, [0, 1])


def started(path, step, rule=RULE):
    ledger = Ledger(path)
    ledger.register_env(EnvInfo(name="toy", skipping=rule))
    ledger.register_trainer(trainer(step=step, groups_per_step=1, max_tasks_per_step=20))
    return ledger


def play(ledger, steps, rewards=rewards_of):
    """Returns the epoch and the task of each ticket that was issued."""
    issued = []
    for step in steps:
        ledger.publish(step - 1, evaluate=False)
        while ledger.lease(step) is None:
            for ticket in ledger.tickets("toy"):
                issued.append((ticket // 6, task := task_index(RULE.seed, ticket, 6)))
                ledger.add(serialized(rewards(task), ticket, version=step - 1))
        ledger.commit(step)
    return issued


def test_a_task_without_variance_is_skipped_for_some_epochs_and_then_tried_again():
    ledger = started(":memory:", 0)
    issued = play(ledger, range(1, 22))
    epochs = {task: [epoch for epoch, n in issued if n == task and epoch < 6] for task in range(6)}
    assert epochs == {task: [*range(6)] for task in range(6)} | {ALWAYS: [0, 3], NEVER: [0, 3]}
    play(ledger, [22])
    assert ledger.task_filter.counts() == {"toy": 2}


@pytest.mark.parametrize("stop", [2, 5, 9])
def test_the_same_tasks_are_skipped_after_a_restart(tmp_path, stop):
    first = play(ledger := started(tmp_path / "store", 0), range(1, stop + 1))
    ledger.close()
    resumed = first + play(started(tmp_path / "store", stop), range(stop + 1, 20))
    assert resumed == play(started(":memory:", 0), range(1, 20))


@pytest.mark.parametrize("rule", [None, RULE.model_copy(update={"tasks": 7})])
def test_the_marks_are_forgotten_when_the_rule_is_off_or_the_tasks_change(rule):
    play(ledger := started(":memory:", 0), range(1, 6))
    assert ledger.task_filter.counts() == {"toy": 2}
    ledger.register_env(EnvInfo(name="toy", skipping=rule))
    assert not any(ledger.task_filter.counts().values())


def test_if_every_task_is_skipped_they_are_tried_again_at_once():
    seen = set()

    def equal_at_first(task):
        return [0, 1] if len(seen) == 6 or seen.add(task) else [0, 0]

    ledger = started(":memory:", 0)
    assert play(ledger, range(1, 4), equal_at_first)[-1][0] == 3


def test_with_a_teacher_a_group_without_variance_is_trained_on():
    answer(ledger := opened(has_teacher=True), rewards=(1, 1))
    assert keys(ledger.lease(1)) == [0, 1]


async def test_an_environment_states_its_rule_and_refuses_one_that_would_do_nothing():
    class Picking(BaseEnv):
        async def get_next_item(self):
            return 0

    assert (await runner_for(Toy)).task_skipping() is None
    assert (await runner_for(Toy, skip_epochs=2)).task_skipping() == RULE.model_copy(update={"tasks": 100})
    for cls, settings in [(Picking, {}), (Toy, {"ensure_scores_are_not_same": False})]:
        with pytest.raises(DistaffError, match=r"env\.skip_epochs"):
            (await runner_for(cls, skip_epochs=2, **settings)).task_skipping()
