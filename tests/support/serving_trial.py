"""Runs the model of examples/serving the way a generation does, and keeps what it computes."""

import jax
import numpy as np

from cache_trial import shuffled_table
from serving.cache import Cache, PagePool
from serving.engine import Engine, Request
from serving.model import empty_layers, forward, logits


@jax.jit
def _advance(model, cache, tokens, new_lengths):
    hidden, cache = forward(model, cache, tokens, new_lengths)
    return logits(model, hidden), cache


def prompt_logits(model, prompt):
    """From one call, which saves compiling a second."""
    cache = Cache(empty_layers(model, 1, len(prompt)), np.zeros(1, int))
    return np.float32(_advance(model, cache, np.array([prompt]), np.array([len(prompt)]))[0])[0]


def every_logit(model, prompts, continuations, page_size=None):
    """Each sequence's logits: its prompt's from one padded call, the rest a token at a time."""
    lengths, steps = np.array([len(prompt) for prompt in prompts]), len(continuations[0])
    padded = np.array([np.pad(prompt, (0, lengths.max() - len(prompt))) for prompt in prompts])
    table, slots = None, (len(prompts), lengths.max() + steps)
    if page_size:
        table, pages = shuffled_table(np.random.default_rng(0), *slots, page_size)
        slots = pages, page_size
    cache = Cache(empty_layers(model, *slots), np.zeros_like(lengths), table)
    first, cache = _advance(model, cache, padded, lengths)
    later = []
    for tokens in np.transpose(continuations):
        scores, cache = _advance(model, cache, tokens[:, None], np.ones_like(lengths))
        later.append(np.float32(scores))
    first, later = np.float32(first), np.concatenate(later, axis=1)
    return [np.concatenate([first[b, :n], later[b]]) for b, n in enumerate(lengths)]


def served(model, requests, page_size=None, *, batch=2, budget=48, **options):
    """The requests arrive three steps apart, at a pool with room for two. Gives the engine."""
    page_size = page_size or 16
    pool = PagePool(2 * -(-max(x.capacity for x in requests) // page_size), page_size)
    engine = Engine(model, pool, batch=batch, budget=budget, **options)
    for request in requests:
        engine.submit(request)
        for _ in range(3):
            engine.step()
    while engine.is_busy:
        engine.step()
    assert sorted(pool.free) == list(range(pool.pages))
    return engine


def generated(model, prompts, count, **options):
    requests = [Request(str(i), prompt, count) for i, prompt in enumerate(prompts)]
    served(model, requests, **options)
    return [request.generated for request in requests]


def relative_error(actual, expected):
    """The largest error of any logit, as a share of the largest logit."""
    actual, expected = np.concatenate(actual), np.concatenate(expected)
    return np.abs(actual - expected).max() / np.abs(expected).max()
