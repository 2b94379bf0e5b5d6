"""Runs the model of examples/serving the way a generation does, and keeps what it computes."""

import jax
import numpy as np

from serving.decoding import Generation
from serving.model import forward, logits, new_cache


@jax.jit
def _advance(model, cache, tokens, new_lengths):
    hidden, cache = forward(model, cache, tokens, new_lengths)
    return logits(model, hidden), cache


def every_logit(model, prompts, continuations, page_size=None):
    """Each sequence's logits: its prompt's from one padded call, the rest a token at a time."""
    lengths, steps = np.array([len(prompt) for prompt in prompts]), len(continuations[0])
    padded = np.array([np.pad(prompt, (0, lengths.max() - len(prompt))) for prompt in prompts])
    first, cache = _advance(model, new_cache(model, lengths + steps, page_size), padded, lengths)
    later = []
    for tokens in np.transpose(continuations):
        scores, cache = _advance(model, cache, tokens[:, None], np.ones_like(lengths))
        later.append(np.float32(scores))
    first, later = np.float32(first), np.concatenate(later, axis=1)
    return [np.concatenate([first[b, :n], later[b]]) for b, n in enumerate(lengths)]


def generated(model, prompts, count, **options):
    generation = Generation(model, prompts, count, **options)
    generation.read_prompts()
    return np.transpose(list(generation.tokens())).tolist()


def relative_error(actual, expected):
    """The largest error of any logit, as a share of the largest logit."""
    actual, expected = np.concatenate(actual), np.concatenate(expected)
    return np.abs(actual - expected).max() / np.abs(expected).max()
