"""The entry of `sample`, whose derivative is the reference's."""

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from registry.contract_row import Row
from registry.entry import Entry
from registry.export_case import f32, forward_only, ints
from registry.kernel_call import BF16, F16, F32, Problem, both_paths, call, normal


def _keys(rows):
    return np.arange(2 * rows, dtype=np.uint32).reshape(rows, 2)


def _log_probs(logits, *, implementation):
    """With the same key for every row, of which `shard_map` shows only some."""
    keys = np.tile(_keys(1), (len(logits), 1))
    return jk.sample(logits, keys, top_k=6, top_p=0.9, implementation=implementation)[1:]


def sample(rows, classes, dtype):
    arrays = {"logits": normal((rows, classes), dtype), "keys": _keys(rows)}
    arrays["top_k"] = np.resize(np.int32([40, 0]), rows)
    return Problem(jk.sample, arrays, {"top_p": 0.7})


ENTRIES = [
    Entry(
        jk.sample,
        contract=[
            Row(
                "sample",
                _log_probs,
                shapes=((4, 11),),
                dtypes=(jnp.float32,),
                specs=(P("data"),),
                result_specs=(P("data"),),
                custom_calls=("jaxkern_sample",),
            )
        ],
        exports={
            "sample": forward_only(
                jk.sample,
                {"logits": f32(3, 50), "keys": _keys(3), "top_k": ints(0, 1, 9)},
                {"top_p": 0.8},
            )
        },
        sanitizer=[
            call("sample_short_rows", sample, 3, 5, F16),
            call("sample_one_block", sample, 2, 1001, BF16),
            both_paths("sample_cluster", sample, 2, 8195, F32),
        ],
    )
]
