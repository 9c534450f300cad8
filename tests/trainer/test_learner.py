"""Every fast gradient is compared with the gradient from single sequences on an unmodified model."""

import statistics
import threading
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from envlib.config import TrainerConfig
from envlib.runtime.errors import DistaffError
from envlib.storage.run_dir import checkpoint_path, list_checkpoints
from modellib.loading import load_model
from tests.support import PACKABLE, UNPACKABLE, awkward_groups, tiny_model, tiny_tokenizer, tuned_model
from trainer.batching.collate import prefetched
from trainer.checkpoint import save_load as checkpoints
from trainer.learner import Learner


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).cpu()


def gradient(model, groups, reference=None, **settings):
    learner = Learner(model, TrainerConfig(**{"dtype": "float32"} | settings), reference)
    samples = learner.samples(groups)
    learner.backward(samples, 0)
    return flat_gradient(model), sum(micro_batch.chunks for micro_batch in learner.plan(samples))


def obvious_gradient(model, groups, reference=None, kl_coef=0.0):
    """GRPO by token, written out with none of the trainer's code."""
    total = sum(label != -100 for group in groups for mask in group.masks for label in mask)
    for group in groups:
        rewards = list(dict(zip(group.episodes, group.scores, strict=True)).values())
        temperatures = [entry["temperature"] for entry in group.overrides or []]
        temperatures = temperatures or [group.temperature] * len(group.tokens)
        for tokens, mask, score, rollout_logprobs, temperature in zip(
            group.tokens, group.masks, group.scores, group.inference_logprobs, temperatures, strict=True
        ):
            ids, trained = torch.tensor(tokens), torch.tensor(mask[1:]) != -100

            def logprobs_under(net, ids=ids, trained=trained, temperature=temperature):
                logits = net(ids[None], use_cache=False).logits[0, :-1] / temperature
                return logits.log_softmax(-1).gather(1, ids[1:, None])[trained, 0]

            logprobs = logprobs_under(model)
            advantage = (score - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            loss = (
                -advantage
                * logprobs
                * (logprobs.detach() - torch.tensor(rollout_logprobs[1:])[trained]).exp().clamp(max=2)
            )
            if reference:
                difference = logprobs - logprobs_under(reference).detach()
                loss = loss + kl_coef * ((-difference).exp() + difference - 1).clamp(max=10)
            (loss.sum() / total).backward()
    return flat_gradient(model)


def error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("kind", PACKABLE)
@pytest.mark.parametrize("prompt_length", [20, 600])
def test_the_trees_gradient_equals_the_padded_one(kind, prompt_length, caplog):
    groups = awkward_groups(prompt_length=prompt_length)
    tree, _ = gradient(tuned_model(kind), groups)
    padded, _ = gradient(tuned_model(kind), groups, prefix_tree=False)
    assert "padded rows" not in caplog.text
    assert error(tree, padded) < 1e-4
    assert error(tree, obvious_gradient(tiny_model(kind), groups)) < 1e-4


@pytest.mark.parametrize("kind", UNPACKABLE)
def test_a_model_that_cannot_use_the_tree_falls_back_with_a_warning(kind, caplog):
    actual, _ = gradient(tuned_model(kind), awkward_groups())
    assert "training on padded rows" in caplog.text
    assert error(actual, obvious_gradient(tiny_model(kind), awkward_groups())) < 1e-4


@pytest.mark.parametrize("prefix_tree", [True, False])
@pytest.mark.parametrize("aggregation", ["token", "episode"])
def test_the_gradient_does_not_depend_on_the_micro_batch_size(prefix_tree, aggregation):
    settings = {"prefix_tree": prefix_tree, "aggregation": aggregation, "algorithm": "rloo"}
    results = [
        gradient(tuned_model(), awkward_groups(), micro_batch_tokens=n, **settings) for n in (9999, 70, 1)
    ]
    assert 1 == results[0][1] < results[1][1] < results[2][1]
    assert max(error(actual, results[0][0]) for actual, _ in results[1:]) < 1e-5


def test_the_kl_term_pulls_towards_the_reference():
    actual, _ = gradient(tuned_model(), awkward_groups(), tuned_model(seed=1), kl_coef=0.3)
    assert error(actual, obvious_gradient(tiny_model(), awkward_groups(), tiny_model(seed=1), 0.3)) < 1e-4
    assert error(actual, obvious_gradient(tiny_model(), awkward_groups())) > 0.1


def test_a_sample_can_be_given_no_advantage():
    (group, _), learner = awkward_groups(), Learner(tuned_model(), TrainerConfig())
    first, *rest = [sample.advantage for sample in learner.samples([group])]
    group.overrides = [{"set_advantage_to_zero": True}] + [None] * len(rest)
    assert first and [sample.advantage for sample in learner.samples([group])] == [0, *rest]


@pytest.mark.parametrize("settings", [{}, {"prefix_tree": False}, {"micro_batch_tokens": 16}])
def test_each_sample_is_trained_at_its_own_temperature_even_where_samples_share_tokens(settings):
    groups = awkward_groups()
    for group in groups:
        group.overrides = [{"temperature": 0.5 + 0.4 * (index % 4)} for index in range(len(group.tokens))]
    actual, _ = gradient(tuned_model(), groups, **settings)
    assert error(actual, obvious_gradient(tiny_model(), groups)) < 1e-4
    assert error(actual, obvious_gradient(tiny_model(), awkward_groups())) > 0.1


def test_the_head_runs_only_where_there_is_a_loss():
    model, groups, seen = tiny_model(), awkward_groups(prompt_length=600), []
    learner = Learner(model, TrainerConfig())
    model.lm_head.register_forward_hook(lambda _, inputs, logits: seen.append(logits[..., 0].numel()))
    learner.step(groups, 0)
    assert 0 < max(seen) < sum(label != -100 for group in groups for mask in group.masks for label in mask)


def test_clipping_acts_from_the_second_update_of_a_step():
    def clipped(updates):
        config = TrainerConfig(updates_per_step=updates, learning_rate=1e-2)
        return Learner(tuned_model(), config).step(awkward_groups(), 0)["train/clip_fraction"]

    assert clipped(1) == 0 < clipped(2)


def test_small_updates_survive_bf16_arithmetic():
    model = tuned_model()
    before = model.lm_head.weight.clone()
    Learner(model, TrainerConfig(dtype="bfloat16", learning_rate=1e-6)).step(awkward_groups(), 0)
    assert model.dtype == torch.float32
    assert (model.lm_head.weight != before).float().mean() > 0.9


def test_a_gradient_that_is_not_finite_is_skipped_and_counted():
    model = tuned_model()
    model.lm_head.weight.register_hook(lambda grad: grad * torch.nan)
    assert Learner(model, TrainerConfig()).step(awkward_groups(), 0)["train/skipped_updates"] == 1
    assert torch.equal(model.lm_head.weight, tiny_model().lm_head.weight)


def test_the_logprob_mismatch_tells_fresh_tokens_from_stale_ones():
    fresh, stale = (Learner(tuned_model(), TrainerConfig()).step(awkward_groups(), v) for v in (0, 1))
    assert fresh["train/logprob_gap"] == stale["train/logprob_gap_stale"] > 0.1
    assert "train/logprob_gap" not in stale


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit", "paged_adamw_8bit"])
def test_a_step_after_a_checkpoint_equals_one_with_no_break(tmp_path, optimizer, device):
    config = TrainerConfig(
        learning_rate=1e-2,
        weight_decay=0.1,
        optimizer=optimizer,
        warmup_steps=3,
        dtype="float32",
        compile=False,
    )
    unbroken = Learner(tuned_model(vocab_size=2048).to(device), config)  # only large tensors are paged
    for step in (1, 2):
        unbroken.step(awkward_groups(step), step - 1)
        checkpoints.save(tmp_path, step, "tiny", unbroken, tiny_tokenizer())
    first = checkpoint_path(tmp_path, 1)
    resumed = Learner(load_model(str(first), torch.device(device), torch.float32), config)
    checkpoints.load_optimizer(first, resumed)
    resumed.step(awkward_groups(2), 1)
    rounding = {"atol": 2e-3, "rtol": 0} if device == "cuda" else {}  # its sums have no fixed order
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), **rounding)
    other = TrainerConfig(optimizer="adamw_8bit" if optimizer == "adamw" else "adamw")
    with pytest.raises(DistaffError, match=r"trainer\.optimizer is now"):
        checkpoints.load_optimizer(first, Learner(tuned_model(), other))
    (tmp_path / "checkpoints" / ".partial").mkdir()
    checkpoints.prune(tmp_path, keep=1)
    assert [checkpoints.read_step(path, "tiny") for path in list_checkpoints(tmp_path)] == [2]


def test_the_8_bit_optimizer_follows_the_plain_one_in_a_quarter_of_the_memory():
    def trained(optimizer):
        learner = Learner(tuned_model(), TrainerConfig(learning_rate=1e-4, optimizer=optimizer))
        for step in range(4):
            learner.step(awkward_groups(step), step)
        weight = learner.model.lm_head.weight
        state = [value for value in learner.optimizer.state[weight].values() if torch.is_tensor(value)]
        return (weight - tiny_model().lm_head.weight).detach(), sum(tensor.nbytes for tensor in state)

    (small, few_bytes), (plain, many_bytes) = trained("adamw_8bit"), trained("adamw")
    assert 0 < error(small, plain) < 0.2
    assert few_bytes < 0.3 * many_bytes


def test_the_gradient_is_scaled_down_to_its_limit_and_never_up():
    def norms(limit):
        learner, seen = Learner(tuned_model(), TrainerConfig(max_grad_norm=limit)), []
        learner.optimizer.register_step_pre_hook(lambda *_: seen.append(flat_gradient(learner.model).norm()))
        return learner.step(awkward_groups(), 0)["train/grad_norm"], seen[0].item()

    norm = obvious_gradient(tiny_model(), awkward_groups()).norm().item()
    assert norms(norm / 10) == pytest.approx((norm, norm / 10), rel=1e-4)
    assert norms(norm * 10) == pytest.approx((norm, norm), rel=1e-4)


@torch.no_grad()
def stock_entropies(model, group):
    for tokens, mask in zip(group.tokens, group.masks, strict=True):
        logits = model(torch.tensor([tokens])).logits[0, :-1][torch.tensor(mask[1:]) != -100]
        yield from torch.distributions.Categorical(logits=logits / group.temperature).entropy().tolist()


@pytest.mark.parametrize("settings", [{}, {"prefix_tree": False}, {"micro_batch_tokens": 16}])
def test_the_entropy_is_that_of_the_sampled_distribution(settings):
    expected = statistics.mean(
        entropy for group in awkward_groups() for entropy in stock_entropies(tiny_model(), group)
    )
    actual = Learner(tuned_model(), TrainerConfig(**settings)).step(awkward_groups(), 0)["train/entropy"]
    assert actual == pytest.approx(expected, rel=1e-5)


def test_compiled_layers_give_the_same_gradient(monkeypatch):
    """Traced as on a GPU, but with no generated kernels, which would take minutes here."""
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))
    settings = {"compile": True, "gradient_checkpointing": True, "micro_batch_tokens": 64}
    actual, _ = gradient(tuned_model("qwen3", num_hidden_layers=12), awkward_groups(), **settings)
    assert error(actual, obvious_gradient(tiny_model("qwen3", num_hidden_layers=12), awkward_groups())) < 1e-4
    assert 0 < len(graphs) < 4 * 12  # the layers share them


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize(
    "settings", [{"compile": False}, {}, {"micro_batch_tokens": 256, "gradient_checkpointing": True}]
)
def test_the_trees_gradient_on_a_gpu(kind, settings):
    groups = awkward_groups(prompt_length=600)
    expected = obvious_gradient(tiny_model(kind), groups)
    assert error(gradient(tiny_model(kind).cuda(), groups, **settings)[0], expected) < 1e-4
    tree, padded = (
        gradient(tiny_model(kind).cuda(), groups, dtype="bfloat16", prefix_tree=on, **settings)[0]
        for on in (1, 0)
    )
    assert error(tree, expected) < 2 * error(padded, expected)


def test_computing_logprobs_keeps_no_bf16_copy_of_the_weights():
    """The probe runs when the servers are awake, and so has no room for autocast's cache."""
    model, copies, alive = tiny_model(), [], []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if operation.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to) and isinstance(
                args[0], torch.nn.Parameter
            ):
                copies.append(weakref.ref(result))
                alive.append(sum(copy() is not None for copy in copies))
            return result

    learner = Learner(model, TrainerConfig(dtype="bfloat16"))
    with Casts():
        learner.compute_logprobs(list(range(2, 20)), 1, 1.0)
    assert (len(copies), max(alive)) == (15, 1)


def test_the_next_micro_batch_is_prepared_while_this_one_is_in_use():
    begun = [threading.Event() for _ in range(4)]

    def prepare(number):
        begun[number].set()
        return number

    for number in prefetched(prepare, range(4)):
        assert all(event.wait(60) for event in begun[: number + 2])
        assert not any(event.is_set() for event in begun[number + 2 :])
    assert number == 3
