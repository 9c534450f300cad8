"""What a vLLM must be started with, where both the launcher and the trainer's checks have to know."""

from pathlib import Path

PLUGIN_FOLDER = Path(__file__).resolve().with_name("vllm_plugin")
REPACK = "distaff_worker.Repack"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def vllm_lora_rank(rank: int) -> int:
    """The least value of `--max-lora-rank` that holds this rank."""
    return next(allowed for allowed in _LORA_RANKS if allowed >= rank)
