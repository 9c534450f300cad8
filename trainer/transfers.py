"""How weights reach a paused server through the run directory: whole, or as a LoRA adapter."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from envlib.errors import DistaffError
from envlib.labels import Label
from trainer.learner import Learner
from trainer.lora import save_adapter
from trainer.samplers import Sampler
from trainer.sharding import full_state
from trainer.vllm_needs import REPACK

PREFIX = "distaff-"
"""Of the folders and adapters that are ours to delete."""


class Transfer(Protocol):
    def label(self, version: int) -> Label: ...

    def prepared(self, label: Label, samplers: Sequence[Sampler]) -> AbstractContextManager[None]:
        """The work that the servers share, done while they still sample."""

    def load(self, sampler: Sampler, label: Label) -> None: ...


def checkpoint_tensors(learner: Learner, samplers: Sequence[Sampler], device: str) -> dict[str, Tensor]:
    """In the precision and under the names that these servers read."""
    bf16 = all(one.setting("vllm_config.model_config.dtype") == "torch.bfloat16" for one in samplers)
    tensors = learner.weights(device, torch.bfloat16 if bf16 else torch.float32)
    if not any(sampler.is_vllm for sampler in samplers):
        return tensors
    # A tied head goes too, as a copy: vLLM would keep its old one, and answer 200.
    state = full_state(learner.model, tensors)
    tensors |= {name: value.to(device, copy=True) for name, value in state.items() if name not in tensors}
    # vLLM knows experts by their names on disk, and skips others without a word.
    renamed = revert_weight_conversion(learner.model, tensors)
    return {name: value.contiguous() for name, value in renamed.items()}


def repacks(sampler: Sampler) -> bool:
    extension = sampler.setting("vllm_config.parallel_config.worker_extension_cls")
    return extension == REPACK and sampler.setting("vllm_config.device_config.device") == "cpu"


class FileTransfer:
    def __init__(self, learner: Learner, folder: Path) -> None:
        # A folder of its own, since it is deleted, and a user may keep files in the one above.
        self._learner, self._folder = learner, folder.resolve() / f"{PREFIX}full"

    def label(self, version: int) -> Label:
        return Label(version)

    @contextmanager
    def prepared(self, label: Label, samplers: Sequence[Sampler]) -> Iterator[None]:
        try:
            with _writing(self._folder):
                tensors = checkpoint_tensors(self._learner, samplers, "cpu")
                save_file(tensors, self._folder / "model.safetensors")
                del tensors
            yield
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            with suppress(OSError):
                self._folder.parent.rmdir()

    def load(self, sampler: Sampler, label: Label) -> None:
        method = "reload_and_repack" if repacks(sampler) else "reload_weights"
        sampler.post("/collective_rpc", {"method": method, "kwargs": {"weights_path": str(self._folder)}})


class AdapterTransfer:
    """Each version has a name and a folder that are never used again, since vLLM caches by them."""

    def __init__(self, learner: Learner, folder: Path) -> None:
        self._learner, self._folder = learner, folder.resolve()

    def label(self, version: int) -> Label:
        return Label(version, f"{PREFIX}{version}-{uuid.uuid4().hex[:8]}")

    @contextmanager
    def prepared(self, label: Label, samplers: Sequence[Sampler]) -> Iterator[None]:
        if not (folder := self._folder / str(label.adapter)).exists():
            with _writing(folder):
                save_adapter(self._learner.model, self._learner.weights("cpu", torch.float32), folder)
        yield
        # vLLM may read an adapter again, and dies if it is gone. A late request may want the last but one.
        for old in sorted(self._folder.glob(f"{PREFIX}*"), key=lambda path: path.stat().st_mtime_ns)[:-2]:
            shutil.rmtree(old)

    def load(self, sampler: Sampler, label: Label) -> None:
        for card in sampler.service.once("/v1/models").json()["data"]:
            if card.get("parent") and card["id"].startswith(PREFIX):
                sampler.post("/v1/unload_lora_adapter", {"lora_name": card["id"]})
        path = self._folder / str(label.adapter)
        sampler.post("/v1/load_lora_adapter", {"lora_name": label.adapter, "lora_path": str(path)})


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except SafetensorError as error:
        raise DistaffError(
            f"the weights could not be written to {folder}: {error}. Free some space"
        ) from None
