"""A real vLLM, a proxy that brings faults into a real server's traffic, and the trainer's side of a swap."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import torch
from fastapi import FastAPI, Request, Response

from envlib.client import InferenceClient
from envlib.config import APIServerConfig, RunConfig, loopback_url
from envlib.pretrained import load_tokenizer
from modellib.loading import load_model
from tests.support import ROOT, free_port, plain_logprobs, serving, wait_for_health
from trainer.learner import Learner
from trainer.lora import add_adapter
from trainer.publisher import Publisher
from trainer.samplers import Samplers

VLLM = {
    "backend": "vllm",
    "vllm_python": os.environ.get("DISTAFF_TEST_VLLM", str(ROOT / ".venv-vllm")),
    "dtype": "float32",
    "kv_cache_gib": 0.1,
}
WIDE = {"hidden_size": 128, "head_dim": 32}
"""vLLM's kernels take no narrower heads."""


@contextlib.contextmanager
def vllm(folder, log, trainer=None, **inference):
    """Started as `distaff run` starts it."""
    url = loopback_url(free_port())
    config = {"model": folder, "trainer": trainer or {}, "inference": VLLM | inference | {"urls": [url]}}

    with (
        Path(log).open("w") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "launcher.roles", "infer"],
            stdin=subprocess.PIPE,  # closing it ends the server
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        process.stdin.write(json.dumps({"config": config, "run_dir": "."}).encode() + b"\n")
        process.stdin.flush()
        wait_for_health(process, url, log, 500)
        yield url


@contextlib.contextmanager
def proxy(url, meddle, port=0):
    """`await meddle(path, body, forward)` gives a response or a dict, or `None` to pass the request on."""
    app = FastAPI()

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def relay(request: Request):
        body = json.loads(await request.body() or "null")

        async def forward(changed=body):
            async with httpx.AsyncClient(verify=False, timeout=300) as http:
                target = url + request.url.path
                return await http.request(request.method, target, params=request.query_params, json=changed)

        answer = await meddle(request.url.path, body, forward)
        answer = await forward() if answer is None else answer
        if isinstance(answer, httpx.Response):
            return Response(answer.content, answer.status_code, media_type=answer.headers.get("content-type"))
        return answer

    with serving(app, port) as own:
        yield own


def publishing(urls, folder, scratch, supervised=False, **settings):
    """The trainer's model, and a publisher of it."""
    settings["inference"] = settings.get("inference", {}) | {"urls": urls}
    config = RunConfig.model_validate({"model": folder, "wait_timeout": 60} | settings)
    model = load_model(folder, torch.device("cpu"), torch.float32)
    if config.trainer.lora_rank:
        add_adapter(model, config.trainer, folder, 0)
    learner, samplers = Learner(model, config.trainer), Samplers(config, supervised)
    return model, Publisher(config, samplers, learner, load_tokenizer(folder), scratch / "weights")


@torch.no_grad()
def disturb(model, size=0.02):
    """Move every trained weight, as a step does."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += size * torch.randn_like(parameter)


@torch.no_grad()
def stock_logprobs(model, prompt, reply, temperature):
    """Of the trainer's model as it is now, with transformers' own attention."""
    before = model.config._attn_implementation
    model.set_attn_implementation("sdpa")
    values = plain_logprobs(model, prompt, reply, temperature).tolist()
    model.set_attn_implementation(before)
    return values


def client_for(*urls, patience=60, **settings):
    client = InferenceClient([APIServerConfig(base_url=url, **settings) for url in urls], temperature=0.7)
    for server in client.pool.servers:
        server.service.patience = patience
    return client
