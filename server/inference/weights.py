"""Loading new weights into the running model."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from server.hosting import HttpError


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """Copy every parameter in place, so tied ones stay tied. A folder that does not fit changes nothing."""
    parameters = dict(model.named_parameters())
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(safe_open(path, "pt")) for path in folder.glob("*.safetensors")]
        except (SafetensorError, OSError) as error:
            raise HttpError(400, f"the weights in {folder} did not open: {error}") from None
        if not files:
            raise HttpError(400, f"the server sees no .safetensors files in {folder}")
        found = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        problems = [f"{name} is unknown" for name in sorted(found.keys() - model.state_dict().keys())]
        for name, parameter in parameters.items():
            if name not in found:
                problems.append(f"{name} is missing")
            elif (shape := found[name].get_slice(name).get_shape()) != list(parameter.shape):
                problems.append(f"{name} has the shape {shape}, not {list(parameter.shape)}")
        if problems:
            raise HttpError(
                400,
                f"the weights in {folder} are not those of the served model: {problems[0]} "
                f"({len(problems)} faults in all). Serve the model that is being trained",
            )
        for name, parameter in parameters.items():
            parameter.copy_(found[name].get_tensor(name))
