"""4-bit layers, against plain layers that hold the same rounded weights."""

import pytest
import torch

from envlib.config import TrainerConfig
from modellib.checkpoints.four_bit import FourBitLinear
from modellib.loading import load_model
from tests.checkpoints import logits_of, save_bitsandbytes, stock_model
from tests.servers import disturb
from tests.support import awkward_groups, save_tiny, tiny_model, with_random_vectors
from trainer.learner import Learner
from trainer.model.lora import add_adapter

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model with biases, and the same model after bitsandbytes has rounded it to NF4."""
    root = tmp_path_factory.mktemp("nf4")
    for name in ("original", "rounded"):
        with_random_vectors(tiny_model("qwen2")).save_pretrained(root / name)
    save_bitsandbytes(root / "rounded", root / "stored", load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return str(root / "original"), str(root / "rounded")


def four_bit_layers(model):
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, FourBitLinear)}


def test_the_weights_are_rounded_as_bitsandbytes_rounds_them_and_take_4_and_a_half_bits(folders):
    original, rounded = folders
    model, expected = load_model(original, CPU, torch.float32, True), logits_of(stock_model(rounded))
    torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=1e-4)
    assert (logits_of(stock_model(original)) - expected).abs().max() > 0.1
    assert len(four_bit_layers(model)) == 14
    for layer in four_bit_layers(model).values():
        assert 8 * sum(buffer.nbytes for buffer in layer.buffers()) == 4.5 * layer.weight.numel()
        assert all(parameter.ndim == 1 for parameter in layer.parameters())


def test_a_4_bit_checkpoint_keeps_its_own_codes_and_its_unquantized_layers(tmp_path):
    plain, skipped = save_tiny(tmp_path / "plain"), ["down_proj", "lm_head"]
    folder = save_bitsandbytes(plain, tmp_path / "fp4", load_in_4bit=True, llm_int8_skip_modules=skipped)
    model = load_model(folder, CPU, torch.float32, True)
    assert len(four_bit_layers(model)) == 12
    torch.testing.assert_close(logits_of(model), logits_of(stock_model(plain)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-4),
        ({"gradient_checkpointing": True, "micro_batch_tokens": 16}, 1e-4),
        ({"dtype": "bfloat16"}, 0.05),
    ],
)
def test_the_adapters_gradient_is_that_of_the_rounded_model(folders, settings, tolerance):
    def gradient(folder, load_in_4bit, **settings):
        config = TrainerConfig(**{"lora_rank": 4, "dtype": "float32"} | settings)
        model = load_model(folder, CPU, getattr(torch, config.dtype), load_in_4bit)
        add_adapter(model, config, folder, 0)
        torch.manual_seed(0)
        disturb(model)
        learner = Learner(model, config)
        learner.compute_logprobs(
            [5, 6, 7], 1, 1.0
        )  # a pass without gradients must leave the layers trainable
        learner.backward(learner.samples(awkward_groups()), 0)
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    expected = gradient(folders[1], False, prefix_tree=False)
    assert (gradient(folders[0], True, **settings) - expected).norm() < tolerance * expected.norm()


def test_no_dequantized_weight_is_kept_for_the_backward_pass(folders):
    layer, saved = load_model(folders[0], CPU, torch.float32, True).model.layers[0].mlp.up_proj, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        layer(torch.randn(3, 64, requires_grad=True))
    assert 0 < sum(saved) < layer.weight.numel()
