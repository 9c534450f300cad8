"""Writes a sample of an adapter on a multimodal base in 4 bits: `python -m tests.samples.make_adapter OUT`.

Never write an old one again: it stands for what users have on disk.
"""

import json
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import transformers

from envlib.config import RunConfig
from tests.checkpoints import QWEN_VISION
from tests.samples.make import MICRO, stored
from tests.support import SHAPE, tiny_tokenizer
from tests.trainer.distributed.rank_process import train
from trainer.distributed.world import World

TRAINER = {"lora_rank": 1, "load_in_4bit": True, "learning_rate": 0.01}
CONFIG = RunConfig(model="model", trainer=TRAINER)

if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder, chdir(folder):
        text = SHAPE | MICRO | {"layer_types": ["full_attention"], "head_dim": 32}
        vision = QWEN_VISION | {
            "hidden_size": 4,
            "intermediate_size": 4,
            "out_hidden_size": 8,
            "patch_size": 1,
        }
        config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("model")
        tiny_tokenizer().save_pretrained("model")
        metrics = train(CONFIG, World(torch.device("cpu")), Path("run"), 2)
        Path("second-step.json").write_text(json.dumps(metrics[1]))
        archive.add(".", filter=lambda entry: None if "step_000002" in entry.name else stored(entry))
