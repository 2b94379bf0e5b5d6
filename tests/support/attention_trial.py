"""Runs attention forward and backward on random inputs and holds it against the oracle."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np

import attention_oracle
import jaxkern as jk
import tf32
from kernel_paths import WITHOUT_GRAPHS
from rounding import EXACT_ROUNDING, assert_accurate, assert_accurate_in_tf32

DIFFERENTIABLE = ("query", "key", "value", "bias", "scale", "alibi_slopes", "sinks")
TILE_ROWS = (16, 32, 64, 80, 96, 128, 192)
EDGES = [rows + step for rows in TILE_ROWS for step in (-1, 0, 1)]


def inputs(T=40, S=None, H=2, K=None, D=64, E=None, batch=(2,), dtype=jnp.bfloat16, seed=0):
    """Standard normal query, key, value and output cotangent."""
    S, K, E = (default if x is None else x for x, default in ((S, T), (K, H), (E, D)))
    shapes = {"query": (T, H, D), "key": (S, K, D), "value": (S, K, E), "out_grad": (T, H, E)}
    rng = np.random.default_rng(seed)
    return {x: rng.standard_normal((*batch, *shape)).astype(dtype) for x, shape in shapes.items()}


def with_residual_grad(arrays):
    query = arrays["query"]
    cotangent = np.random.default_rng(1).standard_normal(query.shape[:-1])
    return arrays | {"residual_grad": cotangent.astype(jnp.promote_types(query.dtype, np.float32))}


def both_passes(arrays, function=jk.dot_product_attention, **options):
    """`out`, `residual` and the gradient of each floating array among the arguments."""
    arguments = {name: x for name, x in arrays.items() if not name.endswith("_grad")}

    def attend(floating):
        out, residual = function(**arguments | floating, **options, return_residual=True)
        return ((out, residual) if "residual_grad" in arrays else (out,)), (out, residual)

    floating = {name: x for name, x in arguments.items() if name in DIFFERENTIABLE}
    _, vjp, (out, residual) = jax.vjp(attend, floating, has_aux=True)
    (grads,) = vjp(tuple(arrays[x] for x in ("out_grad", "residual_grad") if x in arrays))
    return {"out": out, "residual": residual} | {f"{x}_grad": grad for x, grad in grads.items()}


def run(arrays, **options):
    """`both_passes` with the arrays traced and the options static."""
    return jax.device_get(jax.jit(lambda arrays: both_passes(arrays, **options))(arrays))


def run_on_cpu(arrays, **options):
    """The reference, with every rounding that its source asks for."""
    program = jax.jit(lambda x: both_passes(x, **options), compiler_options=EXACT_ROUNDING)
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        return jax.device_get(program(jax.device_put(arrays, cpu)))


def exact(arrays, **options):
    arguments = arrays | options
    for unused in ("function", "precision", "reproducible"):
        arguments.pop(unused, None)
    shared = arguments.pop("broadcast_dropout", False)
    if "dropout_rng" in arguments:
        *batch, queries, heads, _ = arrays["query"].shape
        if shared:
            batch, heads = (), 1
        words = arguments.pop("dropout_rng")
        sizes = (heads, queries, arrays["key"].shape[-3])
        pattern = attention_oracle.dropout_pattern(
            words, int(np.prod(batch)), *sizes, options["dropout_rate"]
        )
        arguments["keep"] = pattern.reshape(*batch, *sizes)
    return attention_oracle.attention(**arguments)


def assert_results(actual, reference, oracle, dtype):
    for name, result in actual.items():
        # No 16-bit rounding stands between the inputs and the residual.
        rounded_to = result.dtype if name == "residual" else dtype
        # A bias or a sink may be narrower than the inputs, and its gradient with it.
        rounded_to = max(rounded_to, result.dtype, key=lambda x: float(jnp.finfo(x).eps))
        assert_accurate(name, result, reference[name], oracle[name], rounded_to)


_last_prepared = {}


def _prepare(arrays, implementation, options):
    """The program, the reference's results and the oracle's, for a test's twin to reuse."""
    key = pickle.dumps((arrays, implementation, options, jax.config.jax_enable_x64))
    if key not in _last_prepared:
        _last_prepared.clear()
        program = jax.jit(
            lambda x: both_passes(x, implementation=implementation, **options),
            compiler_options=WITHOUT_GRAPHS,
        )
        _last_prepared[key] = program, run_on_cpu(arrays, **options), exact(arrays, **options)
    return _last_prepared[key]


def check(arrays, implementation, **options):
    """Checks values and gradients, and returns them."""
    program, reference, oracle = _prepare(arrays, implementation, options)
    actual = dict(reference)
    if implementation is not None:
        actual = jax.device_get(program(arrays))
    dtype = arrays["query"].dtype
    assert actual["out"].dtype == dtype
    assert actual["residual"].dtype == jnp.promote_types(dtype, jnp.float32)
    for name in set(DIFFERENTIABLE) & set(arrays):
        assert actual[f"{name}_grad"].dtype == arrays[name].dtype

    if implementation is None or dtype != np.float32 or options.get("precision") == "highest":
        assert_results(actual, reference, oracle, dtype)
        return actual
    assert_results(reference, reference, oracle, dtype)
    with tf32.products():
        rounded = run_on_cpu(arrays, **options)
    for name, result in actual.items():
        assert_accurate_in_tf32(name, result, rounded[name], oracle[name])
    return actual
