"""The hot swap: new weights reach the running inference server through a file."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from envlib.errors import DistaffError
from envlib.transport import Refused, Service


def swap_weights(server: Service, model: Any, dtype: torch.dtype, version: int, folder: Path) -> None:
    """Requests in flight are held during the swap, and go on from their tokens under the new weights."""
    folder.mkdir(exist_ok=True)
    path = folder / "model.safetensors"
    try:
        save_file({name: value.detach().to("cpu", dtype) for name, value in model.named_parameters()}, path)
    except SafetensorError as error:
        raise DistaffError(f"{path} could not be written: {error}") from None
    server.call("/pause?mode=keep", {})
    try:
        arguments = {"weights_path": str(folder.resolve())}
        server.call("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
        server.call("/reset_prefix_cache?reset_running_requests=true", {})
        server.call("/update_weight_version", {"new_version": str(version)})
    except Refused:
        server.call("/resume", {})  # a refused load changed nothing, and others may be using the server
        raise
    finally:
        path.unlink()
        folder.rmdir()
    server.call("/resume", {})
