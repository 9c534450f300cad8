"""The two places where the reward model can be: in this process, or behind a server."""

import asyncio
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from environments.jokes.judge import Text
from envlib import APIServerConfig, DistaffError
from envlib.client import InferenceClient
from envlib.errors import Unreachable
from envlib.pretrained import load_tokenizer


class LocalScorer:
    """One thread loads and runs the model, so the event loop goes on."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        if importlib.util.find_spec("torch") is None:
            raise DistaffError(
                "a local reward model needs torch. Install the [train] extra, or set env.reward_base_url"
            )
        self._thread = ThreadPoolExecutor(1, "reward")
        self._model = self._thread.submit(_load, name, device, dtype).result()
        self.tokenizer = load_tokenizer(name)
        self.context: int | None = getattr(
            self._model.config.get_text_config(), "max_position_embeddings", None
        )

    async def logprobs(self, texts: list[Text]) -> list[list[float]]:
        from modellib.scoring import continuation_logprobs

        return await asyncio.wrap_future(self._thread.submit(continuation_logprobs, self._model, texts))


def _load(name: str, device: str, dtype: str) -> Any:
    import torch

    from modellib.loading import load_model, pick_device, pick_dtype

    # The sampler works at the same time. With a full team of threads each, both mostly wait for their own.
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    chosen = pick_device(device)
    return load_model(name, chosen, pick_dtype(dtype, chosen))


class RemoteScorer:
    """Any server whose `/v1/completions` takes token ids and echoes their log-probabilities."""

    def __init__(self, server: APIServerConfig, tokenizer_name: str | None, patience: float) -> None:
        client = InferenceClient(server, temperature=1.0)
        self.service = client.service
        self.service.name, self.service.patience = "the reward model's server", patience
        self._name, self.context = client.model.name, client.model.context
        self.tokenizer = client.model.tokenizer(tokenizer_name, "env.reward_tokenizer")

    async def logprobs(self, texts: list[Text]) -> list[list[float]]:
        prompts = [context + continuation for context, continuation in texts]
        request = {"model": self._name, "prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
        reply = await self.service.acall("/completions", request | {"temperature": 1.0})
        try:
            rows = {
                choice["index"]: choice["logprobs"]["token_logprobs"] for choice in reply.json()["choices"]
            }
            return [
                [float(rows[row][place]) for place in range(len(context), len(prompts[row]))]
                for row, (context, _) in enumerate(texts)
            ]
        except (LookupError, TypeError, ValueError):
            raise Unreachable(
                f"{self.service.url} does not echo a prompt's log-probabilities. Use `distaff infer` or "
                "vLLM, or leave env.reward_base_url out"
            ) from None
