"""Puts the inference server together, with vLLM's control routes for swapping weights."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from fastapi import APIRouter, Body, FastAPI
from pydantic import BaseModel

from envlib.config import InferenceConfig, loopback_url
from envlib.errors import DistaffError
from envlib.pretrained import load_tokenizer
from modellib.loading import load_model, pick_device, pick_dtype, vocab_size
from server.hosting import new_app, run_app
from server.inference.completions import Completions
from server.inference.engine import Engine

log = logging.getLogger("distaff")

CPU_CACHE_GIB = 2
GPU_CACHE_SHARE = 0.2
UNSTATED_CONTEXT = 8192


class WeightsPath(BaseModel):
    weights_path: Path


class NewVersion(BaseModel):
    new_version: str


def serve_inference(name: str, config: InferenceConfig, listener: socket.socket) -> None:
    # Each thread that has used torch keeps a team of OpenMP workers. With two teams alive, the workers
    # sleep between operations rather than spin, which slows decoding. So a passing thread does the loading.
    with ThreadPoolExecutor(1) as loader:
        completions = loader.submit(load, name, config).result()
    log.info("%s is served at %s/v1", name, loopback_url(listener.getsockname()[1]))
    try:
        run_app(build_app(completions), listener)
    finally:
        completions.engine.close()


def load(name: str, config: InferenceConfig) -> Completions:
    device = pick_device(config.device)
    model, tokenizer = load_model(name, device, pick_dtype(config.dtype, device)), load_tokenizer(name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise DistaffError(
            f"the embedded server needs a fast tokenizer (tokenizer.json), and '{name}' has none"
        )
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if stated and config.max_model_len and config.max_model_len > stated:
        raise DistaffError(f"max_model_len is {config.max_model_len}, but '{name}' has a context of {stated}")
    cache_bytes = (config.kv_cache_gib or CPU_CACHE_GIB) * 2**30
    if device.type == "cuda" and config.kv_cache_gib is None:
        cache_bytes = torch.cuda.get_device_properties(device).total_memory * GPU_CACHE_SHARE
    folder = Path(name).expanduser()
    return Completions(
        engine=Engine(model, config.max_sequences, cache_bytes),
        tokenizer=tokenizer,
        name=name,
        source=str(folder.resolve()) if folder.is_dir() else name,
        context=config.max_model_len or stated or UNSTATED_CONTEXT,
        vocab_size=vocab_size(model),
        end_ids=_end_ids(model, tokenizer),
    )


def build_app(completions: Completions) -> FastAPI:
    app = new_app("Distaff inference server", invalid_status=400)
    app.get("/v1/models")(completions.models)
    app.post("/v1/completions")(completions.text)
    app.post("/v1/chat/completions")(completions.chat)
    app.include_router(_control_routes(completions.engine))
    return app


def _end_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """A model may have several end tokens, and may name them in either place."""
    listed = model.generation_config.eos_token_id
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def _control_routes(engine: Engine) -> APIRouter:
    routes = APIRouter()

    @routes.post("/pause")
    async def pause(mode: Literal["abort", "wait", "keep"] = "abort") -> dict[str, str]:
        await asyncio.wrap_future(engine.pause(mode))
        return {"status": "paused"}

    @routes.post("/resume")
    async def resume() -> dict[str, str]:
        await asyncio.wrap_future(engine.resume())
        return {"status": "resumed"}

    @routes.get("/is_paused")
    async def is_paused() -> dict[str, bool]:
        return {"is_paused": engine.paused}

    @routes.post("/collective_rpc")
    async def reload_weights(
        method: Annotated[Literal["reload_weights"], Body()], kwargs: WeightsPath
    ) -> dict[str, list[None]]:
        await asyncio.wrap_future(engine.load(kwargs.weights_path))
        return {"results": [None]}

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> dict[str, bool]:
        await asyncio.wrap_future(engine.reset_cache())
        return {"success": True}

    @routes.post("/update_weight_version")
    async def update_weight_version(body: NewVersion) -> dict[str, bool]:
        engine.version = body.new_version
        return {"success": True}

    @routes.get("/weight_info")
    async def weight_info() -> dict[str, str]:
        return {"weight_version": engine.version}

    return routes
