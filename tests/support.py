"""Tiny models, real servers on loopback, and real commands, for the tests to share."""

import contextlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch
import transformers
import uvicorn
from fastapi import FastAPI
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from envlib import APIServerConfig, Completion, Episode, ScoredDataGroup
from envlib.config import InferenceConfig
from envlib.env.runner import EnvRunner
from envlib.runtime.pretrained import encode, load_tokenizer
from envlib.types.episode import merge_calls
from modellib.onednn import use_onednn
from server.http.app import listen
from server.inference.app import build_app, load

ROOT = Path(__file__).parent.parent
TOY = ROOT / "tests" / "toy_env.py"
MEMAGENT = ROOT / "environments" / "memagent.py"
LONGPROC = MEMAGENT.with_name("longproc.py")
PUNCHLINE = MEMAGENT.with_name("punchline.py")
DISTAFF = Path(sys.executable).with_name("distaff")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRETRAINED_BASE = "HuggingFaceTB/SmolLM2-135M"
VOCAB = 300

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 0,
}
# Each is a model type and what sets it apart.
LINEAR_ATTENTION = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
HYBRID = {
    "qwen3_5_text": LINEAR_ATTENTION
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    "granitemoehybrid": LINEAR_ATTENTION
    | {
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_head": 32,
        "mamba_d_state": 8,
        "mamba_chunk_size": 128,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "shared_intermediate_size": 32,
        "attention_multiplier": 0.25,
    },
}
PACKABLE = {
    "llama": {"tie_word_embeddings": True, "attention_dropout": 0.5},
    "qwen3": {},
    "qwen2": {},
    "mistral": {"sliding_window": 7},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    # The caps are so low that they matter to a model with small random weights.
    "gemma2": {
        "sliding_window": 5,
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "gpt_oss": {
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 131072,
    },
    **HYBRID,
}
MOE = {
    "qwen3_moe": PACKABLE["qwen3_moe"],
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
# Its Mamba-1 layers have a scan that Distaff does not know.
UNPACKABLE = {"jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}}
HYBRID_MOE = {
    "qwen3_5_moe_text": HYBRID["qwen3_5_text"] | MOE["qwen3_moe"] | {"shared_expert_intermediate_size": 32}
}
KINDS = PACKABLE | UNPACKABLE | MOE | HYBRID_MOE
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
FUSABLE = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"rope_parameters": YARN, "head_dim": 24},
}


def tiny_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | KINDS[kind] | changes)
    attention = "eager" if kind == "gemma2" else None
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".A_log"):  # a new layer forgets within a few tokens, which would hide a wrong state
            parameter.data.uniform_(-6, -1)
    return model


def tuned_model(kind="llama", seed=0, **changes):
    """As the product loads it. `tiny_model` is the untouched one to compare with."""
    model = tiny_model(kind, seed, **changes)
    use_onednn(model)
    return model


def with_random_vectors(model):
    """Biases start at 0 and norms at 1, which would hide their being left out."""
    torch.manual_seed(2)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def tiny_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<end>", "<start>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "user assistant the quick brown fox jumps over the lazy dog and writes notes about the password"
    core.train_from_iterator([text], trainer)
    template = (
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )


def save_tiny(folder, kind="llama", seed=0, **changes):
    tiny_model(kind, seed, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, prompt, reply, temperature):
    """The slow and obvious way: one sequence, stock attention, all the logits."""
    logits = model(torch.tensor([prompt + reply], device=model.device), use_cache=False).logits[0]
    return (logits[len(prompt) - 1 : -1].float() / temperature).log_softmax(-1)[range(len(reply)), reply]


def completion(prompt, reply, version=0, logprobs=None):
    return Completion(
        text="",
        prompt_ids=prompt,
        token_ids=reply,
        logprobs=logprobs or [-5.0] * len(reply),
        versions=[version] * len(reply),
        finish_reason="stop",
    )


def group_of(rewards, key="0", env="toy", version=0):
    traces = merge_calls([([], completion([5, 6], [7, 8], version))])
    group = ScoredDataGroup.from_episodes([Episode(reward=r, traces=traces) for r in rewards], 1.0)
    group.env, group.key = env, str(key)
    return group


def awkward_groups(seed=0, prompt_length=20, routes=lambda tokens: None):
    """Groups of unequal size with shared prompts, equal replies, a reply that is another's prefix,
    episodes of several rows, rows of several turns, and two temperatures."""
    rng = random.Random(seed)

    def ids(count):
        return [rng.randrange(2, VOCAB) for _ in range(count)]

    system, groups = ids(4), []
    for size, temperature in [(5, 0.7), (3, 1.3)]:
        prompt, common = system + ids(prompt_length), ids(6)
        episodes = []
        for reply in [common, common[:3], common, common[:2] + ids(9), ids(1)][:size]:
            calls = [completion(prompt, reply)]
            if len(episodes) % 2:
                calls.append(completion(prompt + reply + ids(3), ids(4)))
            calls += [
                completion(prompt[:9] + ids(5), ids(rng.randint(1, 5))) for _ in range(len(episodes) % 3)
            ]
            calls = [replace(call, routes=routes(call.prompt_ids + call.token_ids[:-1])) for call in calls]
            episodes.append(Episode(reward=rng.random(), traces=merge_calls(([], call) for call in calls)))
        groups.append(ScoredDataGroup.from_episodes(episodes, temperature))
    return groups


@contextlib.contextmanager
def serving(app, port=0):
    with listen(port) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def embedded(model, routes=False, port=0, **settings):
    """The real inference server, in this process."""
    loaded = load(model, InferenceConfig(**{"device": "cpu"} | settings), routes)
    try:
        with serving(build_app(loaded), port) as url:
            yield url
    finally:
        loaded.engine.close()


@contextlib.contextmanager
def scripted(folder, reply, context=2048):
    """A server whose replies are `reply(prompt)`. Yields its address, and the requests that it has had."""
    app, tokenizer, requests = FastAPI(), load_tokenizer(folder), []
    app.get("/v1/models")(lambda: {"data": [{"id": folder, "max_model_len": context}]})

    @app.post("/v1/completions")
    async def complete(body: dict):
        requests.append(body)
        text, ids = reply(tokenizer.decode(body["prompt"])), []
        for token in encode(tokenizer, text)[: body["max_tokens"]]:
            ids.append(token)
            text = tokenizer.decode(ids, skip_special_tokens=True)
            if token in body["stop_token_ids"] or any(stop in text for stop in body["stop"]):
                break
        for stop in body["stop"]:
            text = text.partition(stop)[0]
        logprobs = {"token_logprobs": [-1.0] * len(ids)}
        return {"choices": [{"text": text, "token_ids": ids, "logprobs": logprobs, "finish_reason": "stop"}]}

    with serving(app) as url:
        yield url, requests


async def runner_for(cls, url=None, /, **settings):
    """An environment that has been set up, and connected if there is a server."""
    servers = [APIServerConfig(base_url=url)] if url else []
    runner = EnvRunner(cls(cls.env_config_cls(**settings), servers), seed=0, wait_timeout=1)
    await (runner.start(training=False) if url else runner.env.setup())
    return runner


async def group_from(runner, ticket, version=None):
    (group,) = await runner.groups(ticket, version)
    return group


def free_port():
    with listen(0) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def wait_for_health(process, url, log, seconds=180):
    def ready():
        assert process.poll() is None, Path(log).read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    wait_until(ready, seconds)


@contextlib.contextmanager
def started(*command, cwd=None, log=None):
    """Give a `log` file for one that would fill its pipe."""
    with log.open("w") if log else contextlib.nullcontext(subprocess.PIPE) as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=cwd, stdout=output, stderr=subprocess.STDOUT, text=True
        )
    with process:
        try:
            yield process
        finally:
            process.kill()


def finished(*command, cwd=None):
    """The exit status and all the output of a command."""
    with started(*command, cwd=cwd) as process:
        output = process.communicate(timeout=500)[0]
    return process.returncode, output


def stdout_of(*command, cwd=None):
    done = subprocess.run([sys.executable, *map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def json_lines(path):
    return (
        [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]] if Path(path).exists() else []
    )


def real_data(name):
    """Real rows keep their own licences, so they are not in the repository."""
    path = Path(os.environ.get("DISTAFF_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is absent: set DISTAFF_TEST_DATA to a folder that has it")
    return path
