"""Loading new weights into the running model."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from envlib.errors import first_line
from modellib.onednn import can_pack, pack
from server.errors import HttpError

Stored = dict[str, tuple[list[int], Callable[[], Tensor]]]
"""By name: a tensor's shape, and how to read it."""


class Weights:
    """The model's own parameters, under the names that they had before any adapter wrapped their layers.

    One that is discarded or packed keeps its shape and holds NaN, so that no use of it can pass unseen.
    """

    def __init__(self, model: Any) -> None:
        self.present = True
        self._model = model
        self._parameters, self._names = dict(model.named_parameters()), set(model.state_dict())
        self._packed: dict[str, Any] = {}

    def pack(self, works: Callable[[], bool]) -> None:
        """For quicker decoding on a CPU. It is undone if the model turns out to read a weight for itself."""
        for path, layer in self._model.named_modules():
            if can_pack(layer) and layer.weight is not self._model.get_input_embeddings().weight:
                self._packed[f"{path}.weight"] = layer
                pack(layer, layer.weight.detach())
                _hollow(layer.weight)
        if not works():
            self.unpack()

    def unpack(self) -> None:
        for layer in self._packed.values():
            if self.present:
                layer.weight.data = layer.packed.to_dense()
            pack(layer, None)
        self._packed = {}

    def discard(self) -> None:
        """Until the next `load`."""
        self.present = False
        for layer in self._packed.values():
            pack(layer, None)
        for parameter in self._parameters.values():
            _hollow(parameter)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Fill the same parameters, so tied ones stay tied. A folder that misfits changes nothing."""
        with ExitStack() as stack:
            try:
                # Mapped, the whole file would count as this process's memory.
                files = [
                    stack.enter_context(safe_open(path, "pt", backend="pread"))
                    for path in folder.glob("*.safetensors")
                ]
            except (SafetensorError, OSError) as error:
                raise HttpError(400, f"the weights in {folder} did not open: {error}") from None
            if not files:
                raise HttpError(400, f"the server sees no .safetensors files in {folder}")
            found: Stored = {
                name: (file.get_slice(name).get_shape(), partial(file.get_tensor, name))
                for file in files
                for name in file.keys()  # noqa: SIM118
            }
            problems = self._problems(found)
            if problems and found.keys() - self._names and self._parameters.keys() - found.keys():
                found, problems = self._converted(found)
            if problems:
                raise HttpError(
                    400,
                    f"the weights in {folder} are not those of the served model: {problems[0]} "
                    f"({len(problems)} faults in all). Serve the model that is being trained",
                )
            for name, parameter in self._parameters.items():
                tensor = found[name][1]()
                if name in self._packed:
                    pack(self._packed[name], tensor.to(parameter.dtype).contiguous())
                elif self.present:
                    parameter.copy_(tensor)
                else:
                    parameter.data = tensor.to(parameter, copy=True)
            self.present = True

    def _problems(self, found: Stored) -> list[str]:
        problems = [f"{name} is unknown" for name in sorted(found.keys() - self._names)]
        for name, parameter in self._parameters.items():
            if name not in found:
                problems.append(f"{name} is missing")
            elif found[name][0] != list(parameter.shape):
                problems.append(f"{name} has the shape {found[name][0]}, not {list(parameter.shape)}")
        return problems

    def _converted(self, found: Stored) -> tuple[Stored, list[str]]:
        """A checkpoint may name and split tensors otherwise, as it does experts. transformers knows how."""
        try:
            twin, report = type(self._model).from_pretrained(
                None,
                config=self._model.config,
                state_dict={name: read() for name, (_, read) in found.items()},
                dtype=self._model.dtype,
                output_loading_info=True,
            )
        except Exception as error:  # any misfit, in many types
            return {}, [first_line(error)]
        problems = [f"{name} is unknown" for name in sorted(report["unexpected_keys"])]
        problems += [f"{name} is missing" for name in sorted(report["missing_keys"])]
        converted: Stored = {name: (list(one.shape), one.detach) for name, one in twin.state_dict().items()}
        return converted, problems or self._problems(converted)


def _hollow(parameter: Tensor) -> None:
    parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)
