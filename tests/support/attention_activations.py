"""Inputs as trained models have them. Normally distributed ones hide what these show."""

import numpy as np

KINDS = ("offsets", "outliers", "peaked")


def _shared(rng, array):
    """One standard normal vector for each head."""
    return rng.standard_normal((*array.shape[:-3], 1, *array.shape[-2:]))


def like_activations(arrays, kind, seed=0):
    """Changes the standard normal query, key and value."""
    rng, dtype = np.random.default_rng([7, seed]), arrays["query"].dtype
    query, key, value = (arrays[x].astype(float) for x in ("query", "key", "value"))
    if kind == "offsets":
        key, value = key + 30 * _shared(rng, key), value + 3 * _shared(rng, value)
    elif kind == "outliers":
        # A few channels are large and nearly constant.
        query, key, value = (
            x + size * _shared(rng, x) * (np.arange(x.shape[-1]) % 23 == 5)
            for x, size in ((query, 4), (key, 100), (value, 10))
        )
    else:
        # Each query is one of its keys, which then takes most of its weight.
        queries, heads = query.shape[-3:-1]
        query = key.take(np.arange(queries) % key.shape[-3], -3)
        query = query.repeat(heads // key.shape[-2], -2)
        value = key if value.shape == key.shape else value
    changed = {"query": query, "key": key, "value": value}
    return arrays | {name: x.astype(dtype) for name, x in changed.items()}


def relative_errors(actual, oracle):
    """The relative L2 error of each result that is finite throughout."""
    return {
        name: np.linalg.norm(np.asarray(x, float) - value) / np.linalg.norm(value)
        for name, x in actual.items()
        if np.isfinite(value := oracle[name].value).all()
    }
