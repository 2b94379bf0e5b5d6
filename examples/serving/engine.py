"""Continuous batching: requests come and go, and each step runs a budget of their tokens.

A step packs a token of each request that is decoding, and then chunks of prompts. A request gets
all its pages when it is admitted, so none is ever preempted.
"""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxkern as jk
from serving import InputError
from serving.cache import NO_PAGE, Cache, Layers, PagePool
from serving.model import Model, empty_layers, forward, logits, require_vocabulary


class Sampling(NamedTuple):
    """As `jk.sample` takes them. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int | None = 0
    top_p: float | None = 1.0
    min_p: float | None = 0.0


@dataclasses.dataclass(eq=False)
class Request:
    name: str
    prompt: Sequence[int]
    new_tokens: int
    sampling: Sampling = Sampling()  # noqa: RUF009  It is immutable.
    key: Sequence[int] = (0, 0)  # A raw JAX key, on which alone its random draws depend.

    generated: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # How many of its tokens the cache holds.
    pages: list[int] = dataclasses.field(default_factory=list)
    is_finished: bool = False

    @property
    def capacity(self) -> int:
        """The last token is never read."""
        return len(self.prompt) + self.new_tokens - 1

    @property
    def unread(self) -> Sequence[int]:
        return list(self.prompt[self.cached :]) or self.generated[-1:]


class _Batch(NamedTuple):
    """All but the packed `tokens` have an entry for each place in the batch."""

    tokens: np.ndarray
    past_lengths: np.ndarray
    new_lengths: np.ndarray
    page_table: np.ndarray
    keys: np.ndarray
    sampling: dict[str, np.ndarray]


def _step(model: Model, layers: Layers, batch: _Batch) -> tuple[jax.Array, Layers]:
    cache = Cache(layers, batch.past_lengths, batch.page_table)
    hidden, cache = forward(model, cache, batch.tokens, batch.new_lengths)
    last = hidden[jnp.cumsum(batch.new_lengths) - 1]
    keys = jax.vmap(jax.random.fold_in)(batch.keys, cache.lengths)
    tokens, _ = jk.sample(logits(model, last), keys, **batch.sampling)
    return tokens, cache.layers


class Engine:
    """Compiles at construction. Then `submit` requests at any time, and `step` while `is_busy`."""

    def __init__(
        self,
        model: Model,
        pool: PagePool,
        *,
        batch: int,
        budget: int,
        stop_tokens: Collection[int] = (),
        cache_dtype: DTypeLike | None = None,
        longest: int | None = None,
    ) -> None:
        """`longest` bounds a request's tokens, and so the width of the page table."""
        self._model, self._pool, self._stop_tokens = model, pool, stop_tokens
        self._batch, self._budget = min(batch, budget), budget
        self._table_width = min(pool.pages_for(longest or model.config.max_positions), pool.pages)
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: list[Request] = []
        self.layers = empty_layers(model, pool.pages, pool.page_size, cache_dtype)
        # The cache is donated, and so updated in place. The smaller program serves mere decoding.
        step = jax.jit(_step, donate_argnums=1)
        self.programs = {
            size: step.lower(model, self.layers, self._pack({}, size)).compile()
            for size in {self._batch, budget}
        }

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> None:
        if len(request.prompt) == 0 or request.new_tokens < 1:
            raise InputError(f"{request.name} must have a prompt, and ask for a token or more")
        require_vocabulary(self._model, request.prompt, request.name)
        if request.capacity > (most := self._model.config.max_positions):
            raise InputError(f"{request.name} is longer than the model's {most:,} positions")
        if not request.sampling.temperature >= 0:
            raise InputError(f"{request.name} must have a temperature of 0 or more")
        if (pages := self._pool.pages_for(request.capacity)) > self._table_width:
            raise InputError(
                f"{request.name} needs {pages:,} pages of {self._pool.page_size:,} tokens, but the "
                f"cache has room for {self._table_width:,}; shorten it, or pass more --pages"
            )
        self._waiting.append(request)

    def step(self) -> dict[Request, int]:
        """The new token of each request that got one."""
        self._admit()
        chunks, room = {}, self._budget
        for request in sorted(self._running, key=lambda request: len(request.unread) > 1):
            chunks[request] = request.unread[:room]
            room -= len(chunks[request])
        size = min(size for size in self.programs if size >= self._budget - room)
        tokens, self.layers = self.programs[size](
            self._model, self.layers, self._pack(chunks, size)
        )

        new = {}
        for (request, chunk), token in zip(chunks.items(), tokens.tolist(), strict=False):
            request.cached += len(chunk)
            if request.cached < len(request.prompt):
                continue
            if token < 0:
                raise InputError(self._not_finite(request))
            if token not in self._stop_tokens:
                request.generated.append(token)
                new[request] = token
            if token in self._stop_tokens or len(request.generated) == request.new_tokens:
                self._finish(request)
        return new

    def _admit(self) -> None:
        """In the order of arrival, so that short requests cannot starve a long one."""
        while self._waiting and len(self._running) < self._batch:
            if self._pool.pages_for(self._waiting[0].capacity) > len(self._pool.free):
                return
            request = self._waiting.popleft()
            request.pages = self._pool.allocate(request.capacity)
            self._running.append(request)

    def _finish(self, request: Request) -> None:
        self._running.remove(request)
        self._pool.release(request.pages)
        request.pages, request.is_finished = [], True

    def _pack(self, chunks: dict[Request, Sequence[int]], size: int) -> _Batch:
        batch = _Batch(
            np.zeros(size, np.int32),
            *np.zeros((2, self._batch), np.int32),
            np.full((self._batch, self._table_width), NO_PAGE, np.int32),
            np.zeros((self._batch, 2), np.uint32),
            {name: np.full(self._batch, x) for name, x in Sampling()._asdict().items()},
        )
        for place, (request, chunk) in enumerate(chunks.items()):
            batch.tokens[batch.new_lengths.sum() :][: len(chunk)] = chunk
            batch.past_lengths[place], batch.new_lengths[place] = request.cached, len(chunk)
            batch.page_table[place, : len(request.pages)] = request.pages
            batch.keys[place] = request.key
            for name, value in request.sampling._asdict().items():
                if value is not None:
                    batch.sampling[name][place] = value
        return batch

    def _not_finite(self, request: Request) -> str:
        advice = "are the checkpoint's weights?"
        if self._model.embedding.dtype == jnp.float16:
            advice = "float16 overflows at 65,504, so try --dtype bfloat16"
        return f"the logits for {request.name} are not finite; {advice}"
