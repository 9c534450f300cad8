import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from envlib import DistaffError
from modellib.loading import load_model, pick_device


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "needs a config.json and weights"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "did not load"),
        (lambda path: save_file(dict(list(load_file(path).items())[:-1]), path), "lacks 1 of its weights"),
    ],
)
def test_a_damaged_model_is_refused(tiny_folder, tmp_path, damage, message):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    damage(folder / "model.safetensors")
    with pytest.raises(DistaffError, match=message):
        load_model(str(folder), torch.device("cpu"), torch.float32)


def test_a_missing_gpu_is_named():
    with pytest.raises(DistaffError, match="no device 'cuda:99'"):
        pick_device("cuda:99")
