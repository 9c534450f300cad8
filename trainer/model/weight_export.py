"""Exports the model's weights, to files or in buckets, under the names that each reader expects."""

from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from envlib.config import TrainerConfig
from envlib.runtime.pretrained import is_adapter, model_folder
from modellib.checkpoints.adapters import write_adapter_config
from modellib.checkpoints.four_bit import dequantize_layers
from modellib.checkpoints.multimodal import base_of, set_base
from modellib.conversion import Conversion, conversions
from modellib.deferred import require_trainable
from modellib.heap import release_free_memory
from modellib.loading import load_model
from trainer.distributed.streaming import Converted, File, Item, Rows, Streamer, in_buckets, size_of
from trainer.distributed.world import World
from trainer.model.lora import ADAPTER_FILE, adapter_parameters
from trainer.oom import PIECES_PER_BUCKET, piece_bytes

Reader = Literal["checkpoint", "vllm", "embedded", "adapter"]
"""The consumer of the weights, which decides their names.

- `checkpoint`: `from_pretrained`. Tensors have their on-disk names, and tied tensors appear once.
- `vllm`: the same, but a tied LM head is sent too, because vLLM would keep its old head and still answer 200.
  vLLM knows experts by their on-disk names, and silently skips other names.
- `embedded`: the embedded server, which takes the parameters under the model's own names.
- `adapter`: peft and both servers, which take only the LoRA adapter.
"""
HEADLESS_IN_VLLM = ("gemma2", "gemma3n_text")
"""vLLM gives these model types no LM head of their own, and fails if it is sent one."""
FILE_BYTES = 50 * 10**9
"""A larger model is saved as several files, as transformers does."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class WeightExporter:
    """Writes a model's weights to files, or gathers them in buckets. The model may be sharded.

    With several ranks, each has an instance, and all must call `write` and `bucket` together.
    """

    def __init__(self, model: Any, config: TrainerConfig, world: World) -> None:
        self._model, self._world = model, world
        self._streamer = Streamer(world, piece_bytes(config))
        self._bucket_bytes = (PIECES_PER_BUCKET - 4) * piece_bytes(config)  # the rest is for gathering
        self._items_for = cache(self._list_items)

    def size(self, reader: Reader, dtype: torch.dtype) -> int:
        """Return the size of the exported weights, in bytes."""
        return size_of(self._items_for(reader, dtype))

    def write(self, folder: Path, reader: Reader, dtype: torch.dtype, files: int = 1) -> None:
        """Have rank 0 write the weights into an existing folder. Rank 0 raises `OSError` if that fails."""
        items = self._items_for(reader, dtype)
        if reader == "adapter":
            self._streamer.write([File(folder / ADAPTER_FILE, items)])
            if self._world.rank == 0:
                names = adapter_parameters(self._model)
                write_adapter_config(self._model, self._model.peft_config["default"], names, folder)
        else:
            self._streamer.write_model(folder, items, files)
        release_free_memory()

    def save_model(self, folder: Path, dtype: torch.dtype, file_bytes: int = FILE_BYTES) -> None:
        """Write a folder that `from_pretrained` loads, with the base's architecture. Only rank 0 calls it."""
        self._model.save_pretrained(folder, state_dict={})  # writes only the configs and any custom code
        self.write(folder, "checkpoint", dtype, -(-self.size("checkpoint", dtype) // file_bytes))
        if base := base_of(self._model):
            base.complete(folder, self._model, dtype)

    def bucket_count(self, reader: Reader, dtype: torch.dtype) -> int:
        return len(in_buckets(self._items_for(reader, dtype), self._bucket_bytes))

    def bucket(self, index: int, reader: Reader, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return one bucket of full tensors on rank 0's device. An oversized tensor has its own bucket."""
        return self._streamer.gather(in_buckets(self._items_for(reader, dtype), self._bucket_bytes)[index])

    def _list_items(self, reader: Reader, dtype: torch.dtype) -> list[Item]:
        if reader in ("adapter", "embedded"):
            named = adapter_parameters(self._model) if reader == "adapter" else self._model.named_parameters()
            return [Rows.all_of(name, parameter, dtype) for name, parameter in dict(named).items()]
        model_type = self._model.config.get_text_config().model_type
        sends_tied = reader == "vllm" and model_type not in HEADLESS_IN_VLLM
        state = {
            name: Rows.all_of(name, tensor, dtype if isinstance(tensor, torch.nn.Parameter) else None)
            for name, tensor in self._model.state_dict(keep_vars=True).items()
            if sends_tied or name not in self._left_out_of_checkpoints
        }
        stored = revert_weight_conversion(self._model, {name: rows.meta for name, rows in state.items()})
        index = {name: position for position, name in enumerate(state)}
        matched = sorted(conversions(self._model, stored, state), key=lambda match: index[match.targets[0]])
        items = [item for match in matched for item in self._items_of(self._as_in_base(match, state), state)]
        # A conversion that transformers cannot follow in both directions leaves some tensors unmatched.
        written = {name for conversion in matched for name in conversion.stored}
        if unmatched := {name: meta for name, meta in stored.items() if name not in written}:
            used = {name for conversion in matched for name in conversion.targets}
            unused = [rows for name, rows in state.items() if name not in used]
            items.append(self._converted(unmatched, unused))
        return items

    def _as_in_base(self, conversion: Conversion, state: dict[str, Rows]) -> Conversion:
        """Use the names of a multimodal base. transformers does not always restore their prefix."""
        if not (original := self._base_conversions.get(conversion.targets[0])) or conversion.convert:
            return conversion
        dtype = state[conversion.targets[0]].meta.dtype
        return replace(original, stored={name: meta.to(dtype) for name, meta in original.stored.items()})

    @cached_property
    def _base_conversions(self) -> dict[str, Conversion]:
        base = base_of(self._model)
        return {match.targets[0]: match for match in (base.conversions if base else []) if not match.convert}

    def _items_of(self, conversion: Conversion, state: dict[str, Rows]) -> list[Item]:
        sources = [state[name] for name in conversion.targets]
        if conversion.convert:
            return [self._converted(conversion.stored, sources)]
        return [
            Rows(name, conversion.stored[name], sources[0].source, rows)
            for name, rows in conversion.stored_rows()
        ]

    def _converted(self, metas: dict[str, Tensor], sources: list[Rows]) -> Converted:
        return Converted(metas, sources, partial(revert_weight_conversion, self._model))

    @cached_property
    def _left_out_of_checkpoints(self) -> set[str]:
        """The second names of tied parameters, and the names that the model class does not save."""
        all_names = dict(self._model.named_parameters(remove_duplicate=False)).keys()
        tied = all_names - dict(self._model.named_parameters()).keys()
        return tied | set(self._model._keys_to_ignore_on_save or [])


def save_plain_model(
    name: str, folder: Path, dtype: torch.dtype, load_in_4bit: bool = False, base: Path | None = None
) -> None:
    """Save a model as `load_model` gives it, with any adapter merged and no quantization.

    `base` is the multimodal checkpoint to complete it from, if the model itself is only the text part.
    """
    require_trainable(name)
    cpu, merges = torch.device("cpu"), is_adapter(model_folder(name))
    model = load_model(name, cpu, torch.float32 if merges else dtype, load_in_4bit)
    dequantize_layers(model)
    if base:
        set_base(model, base)
    WeightExporter(model.to(dtype), TrainerConfig(), World(cpu)).save_model(folder, dtype)
