"""A task that gives several groups has all of them trained, in one step."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envlib.config import ApiConfig
from envlib.types.protocol import EnvInfo
from envlib.types.serialization import SerializedGroup
from server.rollouts.errors import Conflict
from tests.server.rollouts.test_atropos import GROUP, api, begin_with_ours, counts
from tests.server.rollouts.test_ledger import opened, serialized

STEPS = 4


def keys(batch):
    return [SerializedGroup.read(body).metadata.key for body in batch.groups]


def post_task(ledger, ticket, groups, rewards=(0, 1)):
    for key in [*(f"{ticket}.{number}" for number in range(1, groups)), ticket]:
        ledger.add(serialized(rewards, key, version=ledger.run["version"]))


def simulate(rng, staleness, shapes):
    """Interleave two environments' posts with steps. `shapes` says which groups of a task have a signal."""
    ledger = opened(max_staleness=staleness, steps=STEPS, max_tasks_per_step=99, envs=2)
    ledger.register_env(EnvInfo(name="other", weight=2))
    batches, useful, unsent = [], set(), {}
    while len(batches) < STEPS:
        step = len(batches)
        ledger.admit()
        tasks = [(env, ticket) for env in ("toy", "other") for ticket in ledger.tickets(env)]
        if (not tasks or rng.random() < 0.3) and (batch := ledger.lease(step + 1)):
            groups = [SerializedGroup.read(body).metadata for body in batch.groups]
            batches.append([(group.env, group.key) for group in groups])
            ledger.publish(step + 1, evaluate=False)
            continue
        env, ticket = task = rng.choice(tasks)  # a trainer that waits always waits for something
        shape = shapes[ticket % len(shapes)]
        if task not in unsent or rng.random() < 0.1:  # a restarted environment begins the task again
            unsent[task] = [(number, step) for number in [*range(1, len(shape)), 0]]
        number, version = unsent[task].pop(0)
        key = f"{ticket}.{number}" if number else str(ticket)
        ledger.add(serialized([0, shape[number]], key, env, version))
        useful |= {(env, key)} if shape[number] else set()
    return batches, useful, ledger.counts()


@settings(deadline=None, max_examples=40)
@given(
    st.randoms(use_true_random=True),
    st.integers(0, 2),
    st.lists(st.lists(st.booleans(), min_size=1, max_size=5), max_size=4),
)
def test_in_any_order_of_arrival_each_group_with_a_signal_is_trained_once(rng, staleness, shapes):
    shapes = [*shapes, [False, True, True]]
    batches, useful, (states, reasons) = simulate(rng, staleness, shapes)
    assert sorted(group for batch in batches for group in batch) == sorted(useful)
    assert (states["sampling"], states["queued"], list(reasons)) in [(0, 0, ["no_signal"]), (0, 0, [])]
    assert [len({(env, key.partition(".")[0]) for env, key in batch}) for batch in batches] == [2] * STEPS
    if staleness == 0:
        assert simulate(rng, staleness, shapes)[0] == batches


def test_a_batch_is_in_the_order_of_its_tasks_and_of_their_groups():
    ledger = opened()
    post_task(ledger, 1, groups=2)
    post_task(ledger, 0, groups=12)
    assert keys(ledger.lease(1)) == ["0", *(f"0.{number}" for number in range(1, 12)), "1", "1.1"]


def test_a_task_counts_once_among_those_that_a_step_may_try():
    ledger = opened()
    ledger.add(serialized([0, 1], "0.1"))
    while (batch := ledger.lease(1)) is None:
        post_task(ledger, ledger.tickets("toy")[0], groups=3, rewards=[0, 0])
    assert (keys(batch), ledger.env("toy")["next_ticket"]) == (["0.1"], 5)


def test_a_full_queue_does_not_block_the_task_that_the_step_waits_for():
    ledger = opened()
    ledger.config = ApiConfig(max_queued=3)
    post_task(ledger, 0, groups=3)
    post_task(ledger, 1, groups=3)
    assert len(ledger.lease(1).groups) == 6
    ledger.publish(1, evaluate=False)
    ledger.admit()
    with pytest.raises(Conflict, match=r"task 2 of 'toy' do not fit the queue\. Raise api\.max_queued"):
        post_task(ledger, 2, groups=5)


def test_a_task_is_in_flight_until_a_step_has_its_last_group():
    ledger = opened(max_staleness=1)
    for ticket in (0, 1):
        post_task(ledger, ticket, groups=2)
    ledger.add(serialized([0, 1], "2.1"))
    ledger.add(serialized([0, 0], 2))
    ledger.lease(1)
    assert ledger.data_cursors(1)["toy"].in_flight == [2, 3]


@pytest.mark.parametrize("lists", [[3], [1, 4]])
def test_an_atropos_list_that_outnumbers_the_tickets_is_trained_whole(tmp_path, lists):
    with api(tmp_path) as client:
        trainer, _ = begin_with_ours(client)
        for step in (1, 2):
            for size in lists:
                groups = [GROUP | {"scores": [0, 10 * step + number]} for number in range(size)]
                assert client.post("/scored_data_list", json=groups).is_success
            assert len(trainer.lease(step).groups) == sum(lists)
            trainer.published(step, evaluate=False)
        assert counts(client) == {"leased": 2 * sum(lists), "sampling": 2}
