"""Generates tokens for a batch of prompts, with one program for prefill and one for decode."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from serving import InputError
from serving.cache import Cache
from serving.model import Model, forward, logits, new_cache

# Stands in for the token of a sequence that has stopped.
STOPPED = -1
# And for that of one whose logits are not finite, from which sampling would still pick something.
_BROKEN = -2


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 takes the likeliest token.
    min_p: float = 0.0  # Rules out tokens with less than this share of the likeliest's probability.
    seed: int = 0


class _State(NamedTuple):
    cache: Cache
    hidden: jax.Array  # Of each sequence's last token.
    running: jax.Array
    key: jax.Array


def sample(scores: jax.Array, key: jax.Array, sampling: Sampling) -> jax.Array:
    if sampling.temperature < jnp.finfo(jnp.float32).tiny.item():
        return scores.argmax(-1)
    scores = scores.astype(jnp.float32)
    scores = (scores - scores.max(-1, keepdims=True)) / sampling.temperature
    return jax.random.categorical(
        key, jnp.where(jnp.exp(scores) >= sampling.min_p, scores, -jnp.inf)
    )


def _prefill_chunk(model: Model, state: _State, tokens: jax.Array, counts: jax.Array) -> _State:
    hidden, cache = forward(model, state.cache, tokens, counts)
    last = hidden[jnp.arange(len(counts)), counts - 1]
    # A short prompt has ended in an earlier chunk.
    return state._replace(cache=cache, hidden=jnp.where(counts[:, None] > 0, last, state.hidden))


def _decode_step(
    model: Model, state: _State, *, sampling: Sampling, stop_tokens: Sequence[int]
) -> tuple[jax.Array, _State]:
    key, next_key = jax.random.split(state.key)
    scores = logits(model, state.hidden)
    tokens = jnp.where(jnp.isfinite(scores).all(-1), sample(scores, key, sampling), _BROKEN)
    running = state.running & ~jnp.isin(tokens, jnp.array(stop_tokens, jnp.int32))
    # With no new token, a sequence that has stopped neither writes nor attends.
    hidden, cache = forward(model, state.cache, tokens[:, None], running.astype(jnp.int32))
    return jnp.where(running, tokens, STOPPED), _State(cache, hidden[:, 0], running, next_key)


def require_vocabulary(model: Model, tokens: Sequence[int], what: str) -> None:
    if max(tokens) >= len(model.embedding):
        raise InputError(
            f"{what} holds the token {max(tokens)}, but the model has only "
            f"{len(model.embedding):,}; is the tokenizer another model's?"
        )


def _check_prompts(model: Model, prompts: Sequence[Sequence[int]], new_tokens: int) -> None:
    limit = model.config.max_positions
    for number, prompt in enumerate(prompts, 1):
        if len(prompt) == 0:
            raise InputError(f"prompt {number} is empty")
        if len(prompt) + new_tokens > limit:
            fits = limit - len(prompt)
            raise InputError(
                f"prompt {number} is too long: its {len(prompt):,} tokens and {new_tokens:,} new "
                f"ones exceed the model's {limit:,} positions; shorten it"
                + (f", or pass --tokens {fits}" if fits > 0 else "")
            )
        require_vocabulary(model, prompt, f"prompt {number}")


class Generation:
    """Compiles at construction. Then call `read_prompts`, and iterate over `tokens`."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        *,
        sampling: Sampling = Sampling(),  # noqa: B008  It is immutable.
        stop_tokens: Sequence[int] = (),
        page_size: int | None = None,
        chunk_size: int = 512,
    ) -> None:
        _check_prompts(model, prompts, new_tokens)
        self._model, self._new_tokens = model, new_tokens
        self._state = _State(
            new_cache(model, [len(prompt) + new_tokens for prompt in prompts], page_size),
            hidden=jnp.zeros((len(prompts), model.embedding.shape[1]), model.embedding.dtype),
            running=jnp.ones(len(prompts), bool),
            key=jax.random.key(sampling.seed),
        )
        self._chunks = _chunks(prompts, chunk_size)
        step = functools.partial(_decode_step, sampling=sampling, stop_tokens=stop_tokens)
        # The state is donated, so the cache is updated in place.
        prefill_chunk, step = (jax.jit(each, donate_argnums=1) for each in (_prefill_chunk, step))
        self._prefill_chunk = prefill_chunk.lower(model, self._state, *self._chunks[0]).compile()
        self.step = step.lower(model, self._state).compile()

    @property
    def cache(self) -> Cache:
        return self._state.cache

    def read_prompts(self) -> None:
        """Chunked prefill."""
        for chunk in self._chunks:
            self._state = self._prefill_chunk(self._model, self._state, *chunk)
        self._state.hidden.block_until_ready()

    def _start_step(self) -> jax.Array:
        tokens, self._state = self.step(self._model, self._state)
        return tokens

    def tokens(self) -> Iterator[np.ndarray]:
        """Yields one token for each sequence, or `STOPPED`, until all have stopped."""
        started = self._start_step()
        for index in range(self._new_tokens):
            finished = started
            # The device works on the next step while the caller handles this one.
            if index + 1 < self._new_tokens:
                started = self._start_step()
            tokens = np.asarray(finished)
            if (tokens == STOPPED).all():
                return
            if (tokens == _BROKEN).any():
                raise InputError(self._not_finite(prompt=int(tokens.argmin()) + 1))
            yield tokens

    def _not_finite(self, prompt: int) -> str:
        advice = "are the checkpoint's weights?"
        if self._model.embedding.dtype == jnp.float16:
            advice = "float16 overflows at 65,504, so try --dtype bfloat16"
        return f"the logits for prompt {prompt} are not finite; {advice}"


def _chunks(prompts: Sequence[Sequence[int]], at_most: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The prompts, padded on the right and cut into equal parts, with each part's real lengths."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    count = math.ceil(lengths.max() / at_most)
    size = math.ceil(lengths.max() / count)
    padded = np.array([np.pad(each, (0, count * size - len(each))) for each in prompts], np.int32)
    starts = range(0, count * size, size)
    return [(padded[:, i : i + size], np.clip(lengths - i, 0, size)) for i in starts]
