"""Preflight checks for an inference server that joins a run. Each error names the flag that fixes it."""

import importlib.metadata
import logging
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from envlib.clients.completions import FIXED_FIELDS
from envlib.clients.http import HTTPStatusError
from envlib.config import RunConfig
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import base_folder, encode
from envlib.types.routed_experts import decode_routed_experts
from envlib.types.weight_version import WeightVersion
from modellib.attention_window import FULL_ATTENTION, AttentionWindow, configured_window
from modellib.checkpoints.model_config import quantization_config, text_config
from modellib.checkpoints.multimodal import base_of
from modellib.moe_routers import is_moe
from trainer.learner import Learner
from trainer.weight_sync.filesystem import repacks
from trainer.weight_sync.mismatch import PROBE
from trainer.weight_sync.served_checkpoint import skips_weights_on_reload
from trainer.weight_sync.servers import ServerHandle
from trainer.weight_sync.vllm_flags import PLUGIN_FOLDER, REPACK, check_version, release_of, vllm_lora_rank

log = logging.getLogger("distaff")

# vLLM crashes on weights of a different shape, so these config keys are compared before any are sent.
_SHAPE_KEYS = [
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "num_experts_per_tok",
    "tie_word_embeddings",
]
TEMPERATURE = 2.0
"""The temperature of the test request. It is far from 1, so that ignoring it cannot pass for rounding."""


def check_settings(server: ServerHandle, config: RunConfig, model: Any, tokenizer: Any) -> None:
    """Check the server's release, model, tokenizer and flags, without changing its state."""
    if config.inference.transfer == "nccl" and skips_weights_on_reload(model.config.model_type):
        raise DistaffError(
            "over NCCL, vLLM would keep this model's old experts and sinks. Remove inference.transfer"
        )
    if server.is_vllm:
        _check_version(server, config)
    _check_model(server, config.required_model())
    if server.is_vllm and not config.trainer.lora_rank:
        _check_takes_full_weights(server)
    _check_tokenizer(server, config.required_model(), tokenizer)
    _check_attention_window(server, configured_window(config.inference))
    if server.is_vllm and server.info and (flags := _missing_flags(server, config, model)):
        raise DistaffError(
            f"{server.url} cannot be used for training as it is. Start it with {'; and '.join(flags)}"
        )
    if config.inference.transfer == "nccl" and not server.is_vllm:
        raise DistaffError(f"{server.url} is not a vLLM, so it cannot use NCCL. Leave inference.transfer out")
    if server.setting("vllm_config.model_config.generation_config") not in (None, "vllm"):
        log.warning("%s may use the model's sampling defaults. Add --generation-config vllm", server.url)


def check_sampling(server: ServerHandle, version: WeightVersion, prompt: list[int], learner: Learner) -> None:
    """Sample a short completion as an environment would, and check its log-probabilities and routed experts.

    The server must already hold the trainer's weights.
    """
    assert server.model
    max_tokens = min(8, (server.model.context or 99) - len(prompt))
    sampling = {"max_tokens": max_tokens, "temperature": TEMPERATURE, "seed": 0, "ignore_eos": True}
    choice = server.complete(FIXED_FIELDS | sampling | {"prompt": prompt}, version)
    ids, logprobs = choice.get("token_ids"), (choice.get("logprobs") or {}).get("token_logprobs")
    if not ids or not logprobs or len(ids) != len(logprobs):
        raise DistaffError(
            f"{server.url} returns no token ids and log-probabilities. Use `distaff infer` or vLLM, or set "
            "openai.retokenize to train on its text"
        )

    def mismatch(temperature: float) -> float:
        expected = learner.compute_logprobs(prompt + ids, len(prompt), temperature)
        return fmean(abs(a - b) for a, b in zip(logprobs, expected, strict=True))

    if mismatch(TEMPERATURE) > 2 * mismatch(1.0) + 1e-3:
        raise DistaffError(
            f"the log-probabilities of {server.url} ignore the temperature. "
            "Start it with --logprobs-mode processed_logprobs"
        )
    if learner.routers:
        if choice.get("routed_experts") is None:
            raise DistaffError(
                f"trainer.routing_replay is on, but {server.url} returns no routed experts. "
                "Start it with --enable-return-routed-experts"
            )
        shape = learner.routers.shape
        expected = len(prompt + ids) - 1, shape.layers, shape.per_token
        if (actual := decode_routed_experts(choice["routed_experts"]).shape) != expected:
            raise DistaffError(
                f"{server.url} returns routed experts of shape {actual}, but routing replay needs {expected}"
            )


def _check_version(server: ServerHandle, config: RunConfig) -> None:
    if warning := check_version(server.vllm_version, server.url):
        log.warning("%s", warning)
    if config.inference.transfer != "nccl":
        return
    try:
        installed = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return  # `vllm_join` explains how to install it
    if release_of(installed) != release_of(server.vllm_version):
        log.warning(
            "%s has vLLM %s, and the trainer has %s. If the NCCL transfer hangs, install the same in both",
            server.url,
            server.vllm_version,
            installed,
        )


def _check_model(server: ServerHandle, name: str) -> None:
    assert server.model
    source = server.model.source
    if source in (name, str(Path(name).expanduser().resolve())):
        return
    try:
        served, trained = (text_config(base_folder(model, False)) for model in (source, name))
    except (DistaffError, OSError):
        served = trained = {}
    if not served:
        log.warning("%s serves '%s', which is not found here. Only the probe checks it", server.url, source)
        return
    for key in _SHAPE_KEYS:
        if key in served and key in trained and served[key] != trained[key]:
            raise DistaffError(
                f"{server.url} serves '{source}', whose {key} is {served[key]}, but the trainer's is "
                f"{trained[key]}. Start it with --model {name}"
            )


def _check_takes_full_weights(server: ServerHandle) -> None:
    """A vLLM keeps the loader of its checkpoint's format, which fails on plain weights or misreads them."""
    assert server.model
    try:
        method = quantization_config(base_folder(server.model.source, False)).get("quant_method")
    except (DistaffError, OSError):
        return  # `_check_model` has warned of this
    if method:
        raise DistaffError(
            f"{server.url} serves a checkpoint that is quantized with {method}, so it cannot take full "
            "weights. Set trainer.lora_rank, or remove inference.urls so that Distaff starts vLLM on a "
            "dequantized copy"
        )


def _check_tokenizer(server: ServerHandle, name: str, tokenizer: Any) -> None:
    text = PROBE + "".join(tokenizer.all_special_tokens[:16]) + " naïve 糸\n\n"
    try:
        ids = server.post("/tokenize", {"prompt": text, "add_special_tokens": False}).json()["tokens"]
    except HTTPStatusError as error:
        if error.status != 404:
            raise
        log.warning("%s has no /tokenize, so its tokenizer is not checked", server.url)
        return
    if ids != encode(tokenizer, text):
        flag = "--tokenizer" if server.is_vllm else "--model"
        raise DistaffError(f"{server.url} does not use the trainer's tokenizer. Start it with {flag} {name}")


def _check_attention_window(server: ServerHandle, window: AttentionWindow) -> None:
    """Compare the sliding windows directly, because the probe is too short to reveal a difference."""
    if AttentionWindow(**server.setting("kv_budget") or asdict(FULL_ATTENTION)) != window:
        flags = f"--kv-window {window.window} --kv-sinks {window.sinks}"
        raise DistaffError(
            f"the sliding window of {server.url} differs from inference.kv_window and kv_sinks. "
            f"Use `distaff infer` with {'no --kv-window' if window == FULL_ATTENTION else flags}"
        )


def _missing_flags(server: ServerHandle, config: RunConfig, model: Any) -> list[str]:
    """The changes to a vLLM's command line and environment that this run needs."""

    def setting(path: str) -> Any:
        return server.setting(f"vllm_config.{path}")

    rank, on_cpu = config.trainer.lora_rank, setting("device_config.device") == "cpu"
    # vLLM 0.31 moved this setting from the first section to the second.
    enabled = [setting(f"{part}_config.enable_return_routed_experts") for part in ("model", "aux_output")]
    lacks_experts = False in enabled and True not in enabled
    max_rank = setting("lora_config.max_lora_rank") or 0
    skips_weights = not rank and skips_weights_on_reload(model.config.model_type)
    lacks_plugin = ((on_cpu and is_moe(model)) or skips_weights) and not repacks(server)
    loads_towers = setting("model_config.multimodal_config.language_model_only") is False
    missing_by_flag = {
        "--logprobs-mode processed_logprobs": setting("model_config.logprobs_mode") != "processed_logprobs",
        "--enable-return-routed-experts": config.trainer.routing_replay and lacks_experts,
        "no --watermark-config, which skews sampling": setting("watermark_config"),
        f"--enable-lora --max-lora-rank {vllm_lora_rank(rank)}": rank > max_rank,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment": rank
        and server.setting("vllm_env.VLLM_ALLOW_RUNTIME_LORA_UPDATING") is False,
        "--enable-sleep-mode": config.inference.colocate
        and not (on_cpu or setting("model_config.enable_sleep_mode")),
        """--weight-transfer-config '{"backend": "nccl"}'""": config.inference.transfer == "nccl"
        and setting("weight_transfer_config.backend") != "nccl",
        f"--worker-extension-cls {REPACK}, and {PLUGIN_FOLDER} on its PYTHONPATH": lacks_plugin,
        "--language-model-only": config.inference.transfer == "nccl" and base_of(model) and loads_towers,
    }
    return [flag for flag, missing in missing_by_flag.items() if missing]
