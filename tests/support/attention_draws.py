"""Random shapes and combinations of options for attention."""

import numpy as np

from attention_activations import like_activations
from attention_options import BROADCASTS, OPTIONS, broadcast_shape, with_options
from attention_trial import EDGES, inputs


def draw(rng, dtype, narrowest=1, widest=256, kind=None):
    """The arrays and the static options of one call."""
    T, S = (int(rng.choice([rng.choice(EDGES), rng.integers(1, 420)])) for _ in range(2))
    batch, K, group = (int(x) for x in rng.integers(1, 4, 3))
    sizes = (int(rng.choice([rng.choice([64, 128, 256]), rng.integers(1, 257)])) for _ in range(2))
    D, E = (min(narrowest - 1 + size, widest) for size in sizes)
    seed = int(rng.integers(2**32))
    arrays = inputs(T, S, K * group, K, D, D if rng.random() < 0.6 else E, (batch,), dtype, seed)
    if kind is not None:
        arrays = like_activations(arrays, kind, seed)
    share = rng.choice([0.1, 0.3, 0.6])
    arrays, options = with_options(arrays, [x for x in OPTIONS if rng.random() < share], seed)

    if rng.random() < 0.5:
        del arrays["residual_grad"]
    if "bias" in arrays:
        bias = rng.standard_normal(broadcast_shape(rng.choice(BROADCASTS), arrays))
        arrays["bias"] = bias.astype(dtype if rng.random() < 0.5 else np.float32)
    if "mask" in arrays:
        arrays["mask"] = rng.random(broadcast_shape(rng.choice(BROADCASTS), arrays)) < 0.8
    if "query_offset" in arrays and rng.random() < 0.5:
        options["query_offset"] = int(arrays.pop("query_offset")[0])
        options["is_causal"] = bool(rng.random() < 0.5)
    return arrays, options
