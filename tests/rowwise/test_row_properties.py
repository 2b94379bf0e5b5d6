"""Random shapes, dtypes and options against the oracle. A seed always draws the same cases."""

import numpy as np

import row_trial as trial
from random_seeds import each_seed
from row_trial import FLOATS, NORMS, WEIGHTS

CASES = 16


def draw(rng):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def some_of(options):
        return {name: x for name, x in options.items() if one_of(True, False)}

    def broadcast(shape):
        return tuple(one_of(1, size) for size in shape)

    leading = tuple(int(x) for x in rng.integers(1, 7, rng.integers(3)))
    shape, dtype = (*leading, int(2 ** rng.uniform(0, 14))), one_of(*FLOATS)
    function = one_of(*NORMS, "softmax", "log_softmax", "attention_softmax", "cross_entropy")
    if function in NORMS:
        without = tuple(some_of(dict.fromkeys(WEIGHTS)))
        dtypes = one_of(dtype, None), one_of(dtype, np.float32)
        return trial.norm(function, shape, dtype, *dtypes, without, epsilon=one_of(1e-6, 1e-2))
    if function == "cross_entropy":
        options = some_of({"label_smoothing": rng.random(), "z_loss": 0.01, "softcap": 4.0})
        return trial.cross_entropy(shape, one_of(*FLOATS[:3]), **options)
    if function == "attention_softmax":
        shape, keys = (*leading[:1], 2, one_of(1, 5, 12), shape[-1]), shape[-1]
        options = {
            "bias": broadcast(shape),
            "mask": broadcast(shape),
            "alibi": True,
            "scale": rng.normal(),
            "is_causal": True,
            "local_window_size": tuple(int(x) for x in rng.integers(0, keys + 1, 2)),
            "query_offset": int(rng.integers(-3, keys + 3)),
        }
        return trial.attention_softmax(shape, dtype, **some_of(options))
    shape = tuple(int(x) for x in rng.permutation(shape))
    options = some_of({"mask": broadcast(shape), "out": np.float32})
    return trial.softmax(function, shape, dtype, axis=int(rng.integers(len(shape))), **options)


@each_seed(8, without_gpu=2, cases=CASES)
def test_random_cases(implementation, seed):
    rng = np.random.default_rng(seed)
    trial.check([draw(rng) for _ in range(CASES)], implementation)
