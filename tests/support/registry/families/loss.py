"""The entries of the losses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import row_trial
from registry.contract_row import Row, both_calls
from registry.entry import Entry
from registry.export_case import ACTIVATIONS, Export, bf16, f32, ints
from registry.kernel_call import BF16, F16, F32, both_paths, call, from_trial, normals, trained

_BY_TOKEN = P("data", "model")
_LOSS = {"ignore_index": 1, "label_smoothing": 0.1, "z_loss": 0.01}
_HEAD = {"x": bf16(3, 8), "weight": bf16(16, 8), "bias": f32(16), "labels": ints(0, 1, 15)}


def _labels(x):
    # Made from an argument, they are mapped and split along with it.
    return x.argmax(-1).astype(jnp.int32)


def _cross_entropy(logits, *, implementation):
    options = {"ignore_index": 1, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0}
    return (jk.cross_entropy(logits, _labels(logits), implementation=implementation, **options),)


def _token_losses(x, weight, bias, *, implementation, reduction="none"):
    options = {"ignore_index": 1, "chunk_size": 4, "precision": "highest", "reduction": reduction}
    loss = jk.linear_cross_entropy(
        x, weight / 4, _labels(x), bias=bias, implementation=implementation, **options
    )
    return (loss,)


def _sequence_losses(x, weight, bias, *, implementation):
    mean = functools.partial(_token_losses, implementation=implementation, reduction="mean")
    return jax.vmap(mean, (0, None, None))(x, weight, bias)


def _log_probs(x, weight, bias, *, implementation):
    options = {"ignore_index": 1, "temperature": 0.8, "softcap": 9.0, "precision": "highest"}
    return jk.linear_log_probs(
        x, weight / 4, _labels(x), bias=bias, implementation=implementation, **options
    )


def head(function, T, D, V, dtype, **options):
    arrays = normals(dtype, x=(T, D), weight=(V, D), bias=(V,))
    return trained(function, arrays | {"labels": np.arange(-1, T - 1) * 7 % (V + 2)}, options)


loss = from_trial(row_trial.cross_entropy)
linear_loss = from_trial(row_trial.linear_cross_entropy)


def bad_labels(shape, dtype):
    problem = loss(shape, dtype)
    problem.arrays["labels"][[1, 3, -1]] = -1, 2**31 - 1, shape[-1]
    return problem


ENTRIES = [
    Entry(
        jk.cross_entropy,
        contract=[
            Row(
                "cross_entropy",
                _cross_entropy,
                shapes=((2, 4, 7),),
                dtypes=(jnp.bfloat16,),
                specs=(_BY_TOKEN,),
                result_specs=(_BY_TOKEN,),
                custom_calls=both_calls("cross_entropy"),
                result_dtype=jnp.float32,
            )
        ],
        exports={
            "cross_entropy": Export(
                jk.cross_entropy,
                {"logits": ACTIVATIONS, "labels": ints([0, 1, 31], [7, 7, 2])},
                _LOSS | {"softcap": 5.0},
            ),
            "cross_entropy_class_count": Export(
                jk.cross_entropy,
                {"logits": ACTIVATIONS, "labels": ints([0, 1, 31], [7, 7, 2])},
                _LOSS,
            ),
        },
        sanitizer=[
            call("loss_narrow", loss, (67, 11), F32, label_smoothing=0.1, z_loss=0.01, softcap=8.0),
            call("loss_bad_labels", bad_labels, (19, 1001), F16),
            call("loss_pieces", loss, (5, 50_257), BF16),
        ],
    ),
    Entry(
        jk.linear_cross_entropy,
        contract=[
            Row(
                "linear_cross_entropy",
                _token_losses,
                shapes=((2, 12, 8), (11, 8), (11,)),
                dtypes=(jnp.float32,) * 3,
                specs=(_BY_TOKEN, P(), P()),
                result_specs=(_BY_TOKEN,),
                custom_calls=("jaxkern_cross_entropy_forward",),
                kernel_shard=(2, 11),
            ),
            Row(
                "linear_cross_entropy_mean",
                _sequence_losses,
                shapes=((2, 4, 8), (11, 8), (11,)),
                dtypes=(jnp.float32,) * 3,
                specs=(P("data"), P(), P()),
                result_specs=(P("data"),),
                custom_calls=("jaxkern_cross_entropy_forward",),
                kernel_shard=(1, 4, 11),
            ),
        ],
        exports={
            "linear_cross_entropy": Export(
                jk.linear_cross_entropy,
                {"x": ACTIVATIONS, "weight": bf16(16, 32), "labels": ints([0, 1, 15], [7, 7, 2])},
                _LOSS,
            ),
            "linear_cross_entropy_epilogue": Export(
                jk.linear_cross_entropy, _HEAD, _LOSS | {"softcap": 9.0}
            ),
        },
        sanitizer=[
            both_paths("loss_with_gradient_in_place", linear_loss, (5, 8), 70_001, F32),
            call("loss_epilogue", head, jk.linear_cross_entropy, 70, 24, 300, F16, **_LOSS),
        ],
    ),
    Entry(
        jk.linear_log_probs,
        contract=[
            Row(
                "linear_log_probs",
                _log_probs,
                shapes=((2, 4, 8), (11, 8), (11,)),
                dtypes=(jnp.float32,) * 3,
                specs=(_BY_TOKEN, P(), P()),
                result_specs=(_BY_TOKEN, _BY_TOKEN),
                custom_calls=("jaxkern_gemm_logits",),
                backward_calls=("jaxkern_logits_grad",),
                kernel_shard=(2, 8),
            )
        ],
        exports={"linear_log_probs": Export(jk.linear_log_probs, _HEAD, {"temperature": 2.0})},
        sanitizer=[
            both_paths("log_probs", head, jk.linear_log_probs, 150, 72, 1001, BF16, softcap=9.0),
            call("log_probs_float32", head, jk.linear_log_probs, 9, 13, 130, F32),
        ],
    ),
]
