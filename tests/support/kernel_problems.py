"""A problem for each family of kernels: a function of jaxkern, with arrays made by NumPy."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import attention_options
import attention_trial
import cache_trial
import jaxkern as jk
import pointwise_trial
import row_trial
from quantized_oracle import random_weight

BF16, F16, F32, F64 = row_trial.FLOATS


@dataclasses.dataclass(frozen=True)
class Problem:
    function: Callable
    arrays: dict
    options: dict
    differentiated: tuple = ()
    sums_in_any_order: bool = False
    """Whether the last bits of its gradients may vary."""

    def forward(self, arrays, implementation):
        """The results, and the function that gives the gradients if there are any."""
        function = functools.partial(self.function, **self.options, implementation=implementation)
        if not self.differentiated:
            return function(**arrays), None
        floating = {name: arrays[name] for name in self.differentiated}
        return jax.vjp(lambda floating: function(**arrays | floating), floating)


def normal(shape, dtype, seed=0):
    return cache_trial.normal(np.random.default_rng(seed), shape, dtype)


def _normals(dtype, **shapes):
    return {name: normal(x, dtype, seed) for seed, (name, x) in enumerate(shapes.items())}


def _trained(function, arrays, options, frozen=(), **flags):
    """With a gradient for each floating array that is not `frozen`."""
    arrays = {name: x for name, x in arrays.items() if not name.endswith("_grad")}
    floating = (
        name
        for name, x in arrays.items()
        if name not in frozen and jnp.issubdtype(jax.tree.leaves(x)[0].dtype, jnp.floating)
    )
    return Problem(function, arrays, options, tuple(floating), **flags)


def attention(T, S, D, names="", *, E=None, B=2, H=2, K=1, dtype=BF16, bias=None, **options):
    """`names` are those of `attention_options`, and `bias` is its axes and its dtype."""
    arrays = attention_trial.inputs(T, S, H, K, D, E, (B,), dtype)
    arrays, static = attention_options.with_options(arrays, names.split())
    if bias:
        arrays["bias"] = normal(attention_options.broadcast_shape(bias[0], arrays), bias[1])
    options |= static | {"return_residual": True}
    in_any_order = "reproducible" not in options
    return _trained(jk.dot_product_attention, arrays, options, sums_in_any_order=in_any_order)


def interleaved(name, T, S, D, dtype, **options):
    B, H = 3, 3
    shapes = {"qkv": (S, B, H * 3 * D)} if name.startswith("self") else {"kv": (S, B, H * 2 * D)}
    if name.endswith("valatt"):
        shapes["weights"] = (B * H, T, S)
    elif "kv" in shapes:
        shapes["q"] = (T, B, H * D)
    function, in_any_order = getattr(jk.interleaved, name), name.endswith("attention")
    arrays = _normals(dtype, **shapes)
    return _trained(function, arrays, options | {"heads": H}, sums_in_any_order=in_any_order)


def merge(E, dtype):
    rows = (2, 23, 3)
    outs = _normals(dtype, out_a=(*rows, E), out_b=(*rows, E))
    return _trained(jk.merge_attention, outs | _normals(F32, residual_a=rows, residual_b=rows), {})


def _from_case(make):
    def draw(*arguments, **options):
        case = make(*arguments, **options)
        if hasattr(jk, case.function):
            return _trained(getattr(jk, case.function), case.arrays, case.options, case.frozen)
        arrays = {name: x for name, x in case.arrays.items() if name != "out_grad"}
        return Problem(getattr(jk.inference, case.function), arrays, case.options)

    return draw


norm, softmax = _from_case(row_trial.norm), _from_case(row_trial.softmax)
scores, loss = _from_case(row_trial.attention_softmax), _from_case(row_trial.cross_entropy)
linear_loss = _from_case(row_trial.linear_cross_entropy)
activation, rope = _from_case(pointwise_trial.bias_activation), _from_case(pointwise_trial.rope)
rope_qkv = _from_case(pointwise_trial.rope_qkv)
gated, packed = _from_case(pointwise_trial.gated), _from_case(pointwise_trial.packed)
residual = _from_case(pointwise_trial.residual_add_bias)
mix = _from_case(pointwise_trial.moe_residual_mix)


def mapped_norm(shape, dtype):
    def function(x, scale, **options):
        return jax.vmap(functools.partial(jk.rms_norm, **options))(x, scale)

    return _trained(function, _normals(dtype, x=shape, scale=(shape[0], shape[-1])), {})


def bad_labels(shape, dtype):
    problem = loss(shape, dtype)
    problem.arrays["labels"][[1, 3, -1]] = -1, 2**31 - 1, shape[-1]
    return problem


def decode(lengths, **description):
    arguments, _ = cache_trial.problem(lengths, **description)
    options = {name: arguments.pop(name) for name in cache_trial.STATIC if name in arguments}
    arrays = {name: np.asarray(x) for name, x in arguments.items()}
    return Problem(jk.decode_attention, arrays, options | {"return_residual": True})


def bad_decode():
    problem = decode([40, 40, 40, 40, 17], page_size=16)
    problem.arrays["lengths"][:2] = -1, 2**31 - 1
    problem.arrays["page_table"][2:4, 1] = -1, len(problem.arrays["key_cache"])
    return problem


def _caches(past, K, D, dtype, page_size):
    """For 41 slots in each sequence. A page table's last entry lies outside its pool."""
    arrays, leading = {"past_lengths": np.int32(past)}, (len(past), 41)
    if page_size:
        table, pages = cache_trial.shuffled_table(np.random.default_rng(0), *leading, page_size)
        table[-1, -1] = pages
        arrays["page_table"], leading = table, (pages, page_size)
    return arrays | _normals(dtype, key_cache=(*leading, K, D), value_cache=(*leading, K, D))


def append(K, D, dtype, page_size=None):
    # Some writes begin before the first slot, and some end past the last.
    arrays = _caches([0, -2, 17, 39], K, D, dtype, page_size)
    arrays |= _normals(dtype, key=(4, 5, K, D), value=(4, 5, K, D))
    return Problem(jk.append_kv, arrays | {"new_lengths": np.int32([5, 4, 0, 5])}, {})


def cached(past, D, dtype, page_size=None, **options):
    arrays = _caches(past, 2, D, dtype, page_size)
    arrays["qkv"] = normal((len(past), 3, 10 * D), dtype)
    return Problem(jk.inference.cached_attention, arrays, options | {"heads": 6})


def quantize(shape, dtype, group_size):
    return Problem(jk.quantize, _normals(dtype, weight=shape), {"group_size": group_size})


def dequantize(shape, dtype, group_size):
    def function(weight, **options):
        return jk.dequantize(weight, **options)

    return Problem(function, {"weight": random_weight(shape, group_size, dtype)}, {})


def product(M, K, N, group_size, dtype, **options):
    arrays = _normals(dtype, x=(M, K), bias=(N,)) | {"weight": random_weight((K, N), group_size)}
    return Problem(jk.inference.linear, arrays, options)


def mapped_product(entries, M, K, N):
    def function(x, weight, **options):
        return jax.vmap(functools.partial(jk.quantized_matmul, **options))(x, weight)

    arrays = {"x": normal((entries, M, K), BF16), "weight": random_weight((entries, K, N))}
    return Problem(function, arrays, {})
