"""Continuous batching. One thread owns the model, and runs other threads' commands between forward passes."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from envlib.runtime import heartbeat
from envlib.types.weight_version import UNSET
from modellib.architectures.recurrent_layers import has_recurrent_layers
from modellib.attention import apply_attention_window, enable_packed_attention
from modellib.attention_window import FULL_ATTENTION, AttentionWindow
from modellib.heap import release_free_memory
from modellib.moe_routers import Routers
from server.http.errors import HttpError
from server.inference.adapters import Adapter, Adapters
from server.inference.cache import KVCache
from server.inference.forward import cached_logits, uncached_logits
from server.inference.prompt_logprobs import compute_prompt_logprobs
from server.inference.recurrent.cache import HybridCache
from server.inference.sampling import sample
from server.inference.sequence import SamplingParams, Sequence, Token
from server.inference.weights import Weights

log = logging.getLogger("distaff")

T = TypeVar("T")
EngineCommand = tuple[Callable[[], Any], Future[Any]]

IDLE_SECONDS = 1
"""After this long without work, the engine returns its free memory to the operating system."""
PREFILL_TOKENS = 2048
"""No further prompt joins a forward pass that already has this many tokens to prefill."""


class Engine:
    """Samples from a model on a thread of its own. Its public methods may be called from any thread.

    `cache_bytes` is the memory budget of the KV cache. With `routed_experts`, the output includes the experts
    of each token. `window` limits attention to a sliding window with attention sinks.
    """

    def __init__(
        self,
        model: Any,
        max_sequences: int,
        cache_bytes: float,
        routed_experts: bool = False,
        window: AttentionWindow = FULL_ATTENTION,
    ) -> None:
        self.window = window
        self.version, self.dtype = UNSET, model.dtype
        self.paused = self.asleep = False
        self.adapters = Adapters(model)
        self.computed_tokens = 0
        self._model, self._max_sequences = model, max_sequences
        self._weights, self._device = Weights(model), model.device
        self._routers = Routers(model) if routed_experts else None
        self._waiting: deque[Sequence] = deque()
        self._commands: queue.SimpleQueue[EngineCommand | None] = queue.SimpleQueue()
        self._logits = cached_logits
        reason = enable_packed_attention(model)
        apply_attention_window(model, window, reason)
        if reason:
            log.warning("this model gets no batching and no KV cache, and will be slow: %s", reason)
            self._logits = uncached_logits
        cache_class = HybridCache if has_recurrent_layers(model) else KVCache
        self._cache = cache_class(cache_bytes, window, share=model.device.type == "cpu")
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        self._enqueue(self._warm_up).result()

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue sequences. Each gets its output through `deliver`, and is cancelled by setting `done`."""
        self._enqueue(lambda: self._waiting.extend(sequences))

    def prompt_logprobs(
        self, prompt: list[int], alternatives: int, adapter: Adapter | None, temperature: float = 1.0
    ) -> Future[list[Token]]:
        """Compute a prompt's log-probabilities. This works while paused, and does not use the KV cache."""

        def compute() -> list[Token]:
            if not self._weights.present:
                raise HttpError(503, "the weights were discarded during sleep. Reload them first")
            previous, packed = self.adapters.active, self._logits is cached_logits
            try:
                self.adapters.activate(adapter)
                return compute_prompt_logprobs(self._model, prompt, alternatives, packed, temperature)
            finally:
                self.adapters.activate(previous)

        return self._enqueue(compute)

    def pause(self, mode: str) -> Future[None]:
        """Stop sampling until `resume`.

        The mode `abort` ends every request with the tokens that it has so far, `wait` finishes the running
        requests first, and `keep` holds them.
        """

        def pause() -> None:
            self.paused = True
            while mode == "wait" and self._cache.slots:
                self._step()
            if mode == "abort":
                self._abort()

        return self._enqueue(pause)

    def resume(self) -> Future[None]:
        return self._enqueue(lambda: setattr(self, "paused", False))

    def sleep(self, discard: bool = False) -> Future[None]:
        """Abort every request, and release the device's memory until `wake`.

        With `discard`, the weights are dropped too, and new requests also wait for a `load`.
        """

        def sleep() -> None:
            self.asleep = True
            self._abort()
            if discard:
                self._weights.discard()
            self._move(torch.device("cpu"))

        return self._enqueue(sleep)

    def wake(self) -> Future[None]:
        def wake() -> None:
            self._move(self._device)
            self.asleep = self.paused = False

        return self._enqueue(wake)

    def reset_cache(self) -> Future[None]:
        return self._enqueue(self._drop_cache)

    def load(self, folder: Path) -> Future[None]:
        """Update the weights from a folder, and drop the keys and values of the old weights."""

        def load() -> None:
            self._weights.load(folder)
            self._drop_cache()

        return self._enqueue(load)

    def load_adapter(self, name: str, folder: Path) -> Future[None]:
        def load() -> None:
            self._weights.unpack()  # peft may read a layer's weight
            self.adapters.load(name, folder)

        return self._enqueue(load)

    def unload_adapter(self, name: str) -> Future[None]:
        def unload() -> None:
            self.adapters.unload(name, {sequence.sampling.adapter for sequence in self._waiting})

        return self._enqueue(unload)

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _enqueue(self, action: Callable[[], T]) -> Future[T]:
        """Queue an action for the engine's thread."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # the command runs even if its caller is cancelled
        self._commands.put((action, future))
        return future

    @torch.no_grad()
    @heartbeat.watched()
    def _run(self) -> None:
        while True:
            while not self._commands.empty() or not self._can_step():
                if (command := self._next_command()) is None:
                    return
                action, future = command
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)
            with self._failing_requests():
                self._admit()
            self._step()

    def _can_step(self) -> bool:
        ready = not self.paused and not self.asleep and self._weights.present
        return ready and bool(self._waiting or self._cache.slots)

    @heartbeat.idle()
    def _next_command(self) -> EngineCommand | None:
        try:
            return self._commands.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            release_free_memory()
            return self._commands.get()

    def _admit(self) -> None:
        """Move waiting sequences into the cache, in order, for as long as they fit."""
        new_tokens = 0
        while self._waiting and len(self._cache.slots) < self._max_sequences and new_tokens < PREFILL_TOKENS:
            if self._waiting[0].done:
                self._waiting.popleft()
            elif (adapter := self._waiting[0].sampling.adapter) != self.adapters.active:
                if self._cache.slots:
                    return  # a forward pass uses one adapter, so the running sequences finish first
                self._cache.clear()
                try:
                    self.adapters.activate(adapter)
                except HttpError as error:
                    self._waiting.popleft().deliver(error)
            elif self._cache.fits(self._waiting[0], following := next(islice(self._waiting, 1, 2), None)):
                slot = self._cache.add(self._waiting.popleft(), following)
                slot.sequence.cached_tokens = slot.filled if self._logits is cached_logits else 0
                new_tokens += len(slot.sequence.ids) - slot.filled
            else:
                return

    @torch.inference_mode()
    def _step(self) -> None:
        """Sample one token for every running sequence."""
        if not (sequences := [slot.sequence for slot in self._cache.slots]):
            return
        self.computed_tokens += sum(len(slot.sequence.ids) - slot.filled for slot in self._cache.slots)
        with self._failing_requests():
            logits = self._forward()
            draws = [sequence.random.random() for sequence in sequences]
            tokens = sample(logits, [sequence.sampling for sequence in sequences], draws, self.version)
            for sequence, token in zip(sequences, tokens, strict=True):
                sequence.append(token)
            for index in reversed(range(len(sequences))):
                if sequences[index].done:
                    self._cache.remove(index)

    @contextmanager
    def _failing_requests(self) -> Iterator[None]:
        """Fail the running requests on an error, such as running out of memory. Later requests still run."""
        try:
            yield
        except Exception as error:
            sequences = [slot.sequence for slot in self._cache.slots]
            log.exception("a forward pass over %d sequences failed", len(sequences))
            self._cache.clear()
            for sequence in sequences:
                if not sequence.done:
                    sequence.deliver(error)

    def _forward(self) -> torch.Tensor:
        with self._routers.recording() if self._routers else nullcontext():
            logits = self._logits(self._model, self._cache)
            if self._routers:
                self._cache.store_routed_experts(self._routers.recorded())
        self._cache.advance()
        return logits

    def _abort(self) -> None:
        self._drop_cache()
        while self._waiting:
            self._waiting.popleft().finish("abort")

    def _move(self, device: torch.device) -> None:
        self._model.to(device)
        if not self._weights.present:
            self._weights.discard()  # moving the parameters has allocated them at full size again
        torch.cuda.empty_cache()
        release_free_memory()

    def _drop_cache(self) -> None:
        """Drop all keys and values. Running sequences are requeued, and prefilled again."""
        self._waiting.extendleft(reversed([slot.sequence for slot in self._cache.slots]))
        self._cache.clear()

    def _warm_up(self) -> None:
        """Run a first forward pass, from which the cache learns a token's size, and prepack the weights."""
        expected = self._probe_logits()
        if self._logits is cached_logits:
            tolerance = 1e-3 * expected.norm()
            self._weights.prepack(lambda: bool((self._probe_logits() - expected).norm() <= tolerance))
            release_free_memory()

    @torch.inference_mode()
    def _probe_logits(self) -> torch.Tensor:
        self._cache.add(Sequence(0, [*range(10, 14)], SamplingParams(max_tokens=1), 0, None, lambda _: None))
        logits = self._logits(self._model, self._cache)
        self._cache.clear()
        return logits
