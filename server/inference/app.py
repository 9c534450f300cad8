"""Loads the model, and builds and runs the inference server's app."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import torch
from fastapi import FastAPI

from envlib.config import ServerConfig, url_of
from envlib.runtime import heartbeat
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import load_tokenizer
from modellib.attention_window import configured_window
from modellib.loading import absolute_name, end_ids, load_model, pick_device, pick_dtype, vocab_size
from server.http.app import new_app, run_app
from server.inference.completions import Completions
from server.inference.control import control_routes
from server.inference.engine import Engine

log = logging.getLogger("distaff")


def serve_inference(
    name: str, config: ServerConfig, routed_experts: bool, listener: socket.socket, load_in_4bit: bool = False
) -> None:
    # Each thread that has used torch keeps a pool of OpenMP workers. While two pools exist, the workers sleep
    # between operations instead of spinning, which slows decoding. So a short-lived thread loads the model.
    with ThreadPoolExecutor(1) as loader, heartbeat.idle():
        completions = loader.submit(
            heartbeat.watched()(load), name, config, routed_experts, load_in_4bit
        ).result()
    log.info("%s is served at %s/v1", name, url_of(*listener.getsockname()[:2]))
    try:
        run_app(build_app(completions, config), listener)
    finally:
        completions.engine.close()


def load(
    name: str, config: ServerConfig, routed_experts: bool = False, load_in_4bit: bool = False
) -> Completions:
    """Load the model and start its engine. With `routed_experts`, responses include each token's experts."""
    device = pick_device(config.device)
    model = load_model(name, device, pick_dtype(config.dtype, device), load_in_4bit)
    tokenizer = load_tokenizer(name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise DistaffError(f"'{name}' has no fast tokenizer (tokenizer.json), which this server needs")
    model_context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if model_context and config.max_model_len and config.max_model_len > model_context:
        raise DistaffError(
            f"max_model_len is {config.max_model_len}, but '{name}' has a context of {model_context}"
        )
    gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    cache_bytes = config.kv_cache_bytes(gpu_bytes)
    engine = Engine(model, config.max_sequences, cache_bytes, routed_experts, configured_window(config))
    return Completions(
        engine=engine,
        tokenizer=tokenizer,
        name=name,
        source=absolute_name(name),
        context=config.context_length(model_context),
        vocab_size=vocab_size(model),
        end_ids=end_ids(model, tokenizer),
    )


def build_app(completions: Completions, config: ServerConfig | None = None) -> FastAPI:
    limit = (config or ServerConfig()).max_body_mib
    app = new_app("Distaff inference server", 400, limit, "inference.max_body_mib")
    app.get("/v1/models")(completions.models)
    app.post("/v1/completions")(completions.text)
    app.post("/v1/chat/completions")(completions.chat)
    app.post("/generate")(completions.generate)
    app.include_router(control_routes(completions))
    return app
