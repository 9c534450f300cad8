"""LoRA adapters on the served model, through peft."""

import itertools
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envlib.runtime.errors import first_line
from envlib.runtime.pretrained import ADAPTER_CONFIG, ADAPTER_FILE
from modellib.checkpoints.adapters import read_adapter
from server.http.errors import HttpError


@dataclass(frozen=True)
class Adapter:
    """A loaded LoRA adapter."""

    key: str
    """The adapter's name inside the model. A key is never reused."""
    path: str


class Adapters:
    """Loads, unloads and switches adapters. One is active at a time. Call it on the engine's thread."""

    def __init__(self, model: Any) -> None:
        self.named: dict[str, Adapter] = {}
        self.active: Adapter | None = None
        self._model, self._numbers = model, itertools.count()

    def load(self, name: str, folder: Path) -> None:
        if name in self.named:
            raise HttpError(400, f"the adapter {name!a} is already loaded. Use another name", "lora_name")
        # Without these files, peft would search the Hub or unpickle a file.
        if not all((folder / file).is_file() for file in (ADAPTER_CONFIG, ADAPTER_FILE)):
            raise HttpError(404, f"the server finds no safetensors adapter in {folder}", "lora_path")
        adapter = Adapter(f"adapter{next(self._numbers)}", str(folder))
        try:
            config, tensors = read_adapter(folder, self._model)
            # peft warns whenever a model has several adapters.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                report = self._model.load_adapter(
                    adapter_name=adapter.key, peft_config=config, adapter_state_dict=tensors, hotswap=False
                )
            missing = [key for key in report.missing_keys if adapter.key in key]
            if unmatched := [*report.unexpected_keys, *missing]:
                raise ValueError(f"{unmatched[0]} has no match")
        except Exception as error:  # peft and transformers raise many unrelated types
            raise HttpError(400, f"the adapter in {folder} did not load: {first_line(error)}") from None
        else:
            # The dict is replaced rather than changed, because the routes read it from another thread.
            self.named = self.named | {name: adapter}
        finally:
            self._model.eval()
            self.activate(self.active)

    def unload(self, name: str, in_use: Collection[Adapter | None]) -> None:
        """Remove an adapter's name. Requests that use it may finish, and a later call frees its weights."""
        if name not in self.named:
            raise HttpError(404, f"there is no adapter {name!a}", "lora_name")
        self.named = {other: adapter for other, adapter in self.named.items() if other != name}
        kept = {adapter.key for adapter in [*self.named.values(), *in_use, self.active] if adapter}
        if unused := [key for key in self._loaded() if key not in kept]:
            self._model.delete_adapter(unused)
            self.activate(self.active)

    def activate(self, adapter: Adapter | None) -> None:
        """Apply this adapter in the following forward passes. `None` selects the base model."""
        if adapter:
            if adapter.key not in self._loaded():
                raise HttpError(404, "the adapter has been unloaded", "model")
            self._model.enable_adapters()
            self._model.set_adapter(adapter.key)
        elif self._loaded():
            self._model.disable_adapters()
        self.active = adapter

    def _loaded(self) -> list[str]:
        return list(getattr(self._model, "peft_config", {}))
