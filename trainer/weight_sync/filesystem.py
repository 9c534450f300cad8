"""Weight transfer through files: full weights or a LoRA adapter. It also defines the `Transfer` interface."""

import ipaddress
import logging
import os
import shutil
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Protocol

import httpx
import torch
from torch import Tensor

from envlib.clients.http import HTTPStatusError
from envlib.runtime.errors import DistaffError, first_line
from envlib.types.weight_version import WeightVersion
from trainer.distributed.streaming import MAX_WRITERS
from trainer.learner import Learner
from trainer.model.weight_export import Reader
from trainer.weight_sync import shared_memory
from trainer.weight_sync.servers import ServerHandle
from trainer.weight_sync.vllm_flags import REPACK

log = logging.getLogger("distaff")

MIN_FILE_BYTES = 2**27
"""Full weights are split into files of at least this size, since threads can only write separate files."""
PREFIX = "distaff-"
"""Marks the folders and adapters that the trainer created, and may therefore delete."""
NO_ROOM = (
    "weight updates go through the run directory, which is slower, while %s has no room for %.0f MiB. "
    "In Docker, raise --shm-size"
)


class Transfer(Protocol):
    """A way to get the trainer's weights into the inference servers."""

    def weight_version(self, version: int) -> WeightVersion:
        """The `WeightVersion` under which the servers will hold this version."""
        return WeightVersion(version)

    def prepared(
        self, version: WeightVersion, servers: Sequence[ServerHandle]
    ) -> AbstractContextManager[None]:
        """Do the work that all servers share while they are still sampling, and clean up on exit."""
        return nullcontext()

    def load(self, server: ServerHandle, version: WeightVersion) -> None:
        """Load the weights into one paused server. Calls for different servers run in parallel threads."""


def format_for(servers: Sequence[ServerHandle]) -> tuple[Reader, torch.dtype]:
    """The tensor naming scheme and the dtype that all of these servers can load."""
    bf16 = all(server.setting("vllm_config.model_config.dtype") == "torch.bfloat16" for server in servers)
    reader: Reader = "vllm" if any(server.is_vllm for server in servers) else "embedded"
    return reader, torch.bfloat16 if bf16 else torch.float32


def checkpoint_tensors(learner: Learner, servers: Sequence[ServerHandle], device: str) -> dict[str, Tensor]:
    """A full copy of the tensors that these servers are sent, for inspecting a small model."""
    weights, weight_format = learner.exporter, format_for(servers)
    buckets = (weights.bucket(index, *weight_format) for index in range(weights.bucket_count(*weight_format)))
    return {name: tensor.to(device) for bucket in buckets for name, tensor in bucket.items()}


def repacks(server: ServerHandle) -> bool:
    """Whether the server is a vLLM with the `Repack` worker extension."""
    return server.setting("vllm_config.parallel_config.worker_extension_cls") == REPACK


class FileTransfer(Transfer):
    """Sends full weights as safetensors files.

    The files go to shared memory if it has room and the servers can see it, and otherwise to the run
    directory. `own_servers` means that `distaff run` started the servers, as this user on this machine.
    """

    def __init__(self, learner: Learner, folder: Path, own_servers: bool = False) -> None:
        # Use a subfolder, because it gets deleted and the user may keep files in `folder`.
        self._learner, self._disk_folder = learner, folder.resolve() / f"{PREFIX}full"
        self._own_servers = own_servers
        self._memory_folder: Path | None = None
        self._sees_memory: dict[ServerHandle, bool] = {}
        """Whether each server could load from shared memory. An entry lasts until its server restarts."""
        self._copy_lock = threading.Lock()
        self._reported_no_room = False

    @contextmanager
    def prepared(self, version: WeightVersion, servers: Sequence[ServerHandle]) -> Iterator[None]:
        for server in servers:
            if server.version is None:
                self._sees_memory.pop(server, None)
        weights, weight_format = self._learner.exporter, format_for(servers)
        size = weights.size(*weight_format)
        file_count = max(1, min(MAX_WRITERS, os.cpu_count() or 1, size // MIN_FILE_BYTES))
        shared_memory.remove_leftovers()
        self._clear_disk()
        with ExitStack() as stack:
            stack.callback(self._clear_disk)
            self._memory_folder = None
            visible = all(map(self._may_see_memory, servers))
            if visible and shared_memory.has_room(size):
                # Shared memory may be read-only, or may have filled up since the check.
                with suppress(OSError), ExitStack() as attempt:
                    folder = attempt.enter_context(shared_memory.shared_folder())
                    weights.write(folder, *weight_format, file_count)
                    self._memory_folder = folder
                    stack.push(attempt.pop_all())
            if not self._memory_folder:
                if visible and not self._reported_no_room:
                    self._reported_no_room = True
                    log.info(NO_ROOM, shared_memory.ROOT, shared_memory.HEADROOM * size / 2**20)
                with _writing(self._disk_folder):
                    weights.write(self._disk_folder, *weight_format, file_count)
            yield

    def load(self, server: ServerHandle, version: WeightVersion) -> None:
        if self._memory_folder:
            try:
                _reload(server, self._memory_folder)
            except HTTPStatusError:
                if self._own_servers or server in self._sees_memory:
                    raise
            else:
                self._sees_memory[server] = True
                return
            # The server is in another container, behind a tunnel, or run by another user. It is still
            # paused, and a load that found no files is harmless if a good one follows before any request.
            log.info("%s cannot load from shared memory, so the run directory is used", server.url)
            self._sees_memory[server] = False
            with self._copy_lock:
                if not self._disk_folder.exists():
                    with _writing(self._disk_folder):
                        for path in self._memory_folder.iterdir():
                            shutil.copyfile(path, self._disk_folder / path.name)
        _reload(server, self._disk_folder)

    def _may_see_memory(self, server: ServerHandle) -> bool:
        if server in self._sees_memory:
            return self._sees_memory[server]
        if self._own_servers:
            return True
        # Only try a single worker. After a failed call, a vLLM with several workers mistakes their late
        # responses for those of its next call.
        kinds = ("tensor", "pipeline", "data")
        sizes = [server.setting(f"vllm_config.parallel_config.{kind}_parallel_size") for kind in kinds]
        return set(sizes) <= {None, 1} and _is_loopback(server.url)

    def _clear_disk(self) -> None:
        shutil.rmtree(self._disk_folder, ignore_errors=True)
        with suppress(OSError):
            self._disk_folder.parent.rmdir()


class AdapterTransfer(Transfer):
    """Sends a LoRA adapter. Each version gets a unique name and folder, because vLLM caches by both."""

    def __init__(self, learner: Learner, folder: Path) -> None:
        self._learner, self._folder = learner, folder.resolve()

    def weight_version(self, version: int) -> WeightVersion:
        return WeightVersion(version, f"{PREFIX}{version}-{uuid.uuid4().hex[:8]}")

    @contextmanager
    def prepared(self, version: WeightVersion, servers: Sequence[ServerHandle]) -> Iterator[None]:
        if not (folder := self._folder / str(version.adapter)).exists():
            with _writing(folder):
                self._learner.exporter.write(folder, "adapter", torch.float32)
        yield
        # Keep the last two adapters. A late request may name the previous one, and vLLM crashes if it reads
        # an adapter again and finds the files gone.
        for old in sorted(self._folder.glob(f"{PREFIX}*"), key=lambda path: path.stat().st_mtime_ns)[:-2]:
            shutil.rmtree(old)

    def load(self, server: ServerHandle, version: WeightVersion) -> None:
        for card in server.service.once("/v1/models").json()["data"]:
            if card.get("parent") and card["id"].startswith(PREFIX):
                server.post("/v1/unload_lora_adapter", {"lora_name": card["id"]})
        path = self._folder / str(version.adapter)
        server.post("/v1/load_lora_adapter", {"lora_name": version.adapter, "lora_path": str(path)})


def _reload(server: ServerHandle, folder: Path) -> None:
    method = "reload_and_repack" if repacks(server) else "reload_weights"
    server.post("/collective_rpc", {"method": method, "kwargs": {"weights_path": str(folder)}})


def _is_loopback(url: str) -> bool:
    host = httpx.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Create the folder, and turn a failure to write in it into an error for the user."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except OSError as error:
        raise DistaffError(
            f"the weights could not be written to {folder}: {first_line(error)}. Free some space"
        ) from None
