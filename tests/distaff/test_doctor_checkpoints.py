"""`distaff doctor` on each kind of checkpoint."""

import re

import pytest
import torch

from distaff.doctor.command import doctor
from distaff.doctor.trainer_memory import ModelShape, persistent_bytes
from envlib.config import RunConfig, TrainerConfig
from modellib.loading import load_model
from tests.checkpoints import save_adapter, save_family
from tests.support import TOY, embedded
from trainer.model.lora import add_adapter


def test_doctor_samples_from_an_adapter_on_a_multimodal_base(tmp_path, capsys):
    save_adapter(save_family(tmp_path / "base", "llava"), adapter := str(tmp_path / "adapter"))
    with embedded(adapter) as url:
        doctor(RunConfig(model=adapter, env={"type": str(TOY)}, inference={"urls": [url]}), None, None, 2)
    report = capsys.readouterr().out
    assert re.search(r"ok +logprob mismatch", report) and "The run should fit" in report


def test_the_estimate_of_4_bit_weights_is_what_the_model_holds(tiny_folder):
    config = TrainerConfig(lora_rank=2, load_in_4bit=True)
    model = load_model(tiny_folder, torch.device("cpu"), torch.float32, load_in_4bit=True)
    add_adapter(model, config, tiny_folder, 0)
    held = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    assert persistent_bytes(ModelShape.of(tiny_folder), config, False)["weights"] == pytest.approx(
        held, rel=0.01
    )
