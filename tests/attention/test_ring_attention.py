"""`ring_attention`'s values and gradients, on several CPU devices and on one of any kind."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from attention_trial import both_passes, inputs, run, with_residual_grad
from ring_trial import AXIS, SEQUENCE, assert_right, check, mesh_of, over_mesh, run_under_vmap
from rounding import assert_same

host = pytest.mark.host


def small(T=24, S=None, dtype=np.float32, **sizes):
    return with_residual_grad(inputs(T, S, **{"H": 4, "K": 2, "D": 8, "E": 5} | sizes, dtype=dtype))


def segments(length, seed=0):
    """Documents that cross the pieces' edges, with ids in no order."""
    rng = np.random.default_rng(seed)
    return rng.permutation(9)[np.sort(rng.integers(0, 5, (2, length)))].astype(np.int32)


@host
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"scale": -0.5}),
        (8, {"is_causal": True, "softcap": 1.5}),
        (8, {"local_window_size": (4, 7)}),
        (4, {"local_window_size": (1, 2**40)}),
        (6, {"local_window_size": (5, 9), "is_causal": True}),
    ],
)
def test_equals_attention_over_the_whole_sequence(size, options):
    check(over_mesh(mesh_of(size)), small(), **options)


@host
@pytest.mark.parametrize(
    ("dtype", "choice"), [(jnp.bfloat16, None), (np.float64, None), (np.float16, "xla")]
)
def test_options_together(dtype, choice):
    options = {"is_causal": True, "local_window_size": 20, "softcap": 3.0}
    with jax.enable_x64(dtype == np.float64):
        scale = np.asarray(0.4, jnp.promote_types(dtype, np.float32))
        arrays = small(32, dtype=dtype) | {"scale": scale, "segment_ids": segments(32)}
        check(over_mesh(mesh_of(4)), arrays, choice, **options)


@host
@pytest.mark.parametrize(
    ("T", "S", "options"),
    [(12, 28, {"is_causal": True}), (28, 12, {"local_window_size": (3, 1)})],
)
def test_queries_and_keys_of_different_lengths(T, S, options):
    check(over_mesh(mesh_of(4)), small(T, S), **options)


@host
def test_query_that_sees_no_key():
    ids = segments(24)
    actual = check(over_mesh(mesh_of(4)), small(), segment_ids=(np.where(ids % 2, ids, -1), ids))
    blind = ids % 2 == 0
    assert blind.any()
    assert np.isneginf(actual["residual"][blind]).all()
    assert not actual["out"][blind].any()
    assert not actual["query_grad"][blind].any()


@host
@pytest.mark.parametrize("sizes", [{"T": 0}, {"S": 0}, {"batch": (0,)}])
def test_empty_arrays(sizes):
    arrays = small(**sizes)
    actual = run(arrays, function=over_mesh(mesh_of(4)), is_causal=True)
    assert_same(actual, run(arrays, is_causal=True), np.float32)


@host
def test_hidden_blocks_are_not_computed():
    # A block that ran would spread this by multiplying it with weights of zero.
    arrays = small()
    arrays["value"][:, 18:] = np.nan
    actual = run(arrays, function=over_mesh(mesh_of(4)), is_causal=True)
    assert np.isfinite(actual["out"][:, :18]).all()
    assert np.isfinite(actual["query_grad"][:, :18]).all()


@host
@pytest.mark.parametrize("choice", [None, "xla"])
def test_sums_over_pieces_lose_no_small_term(choice):
    # These are the pieces' shares of the result. In bfloat16, 256 + 1 is 256.
    zeros = np.zeros((1, 8, 1, 1), jnp.bfloat16)
    terms = 8 * np.array([256, 1, 1, 1, 1, 1, 1, 2], jnp.bfloat16).reshape(zeros.shape)
    arrays = {"query": zeros, "key": zeros, "value": terms, "out_grad": terms}
    actual = run(arrays, function=over_mesh(mesh_of(8)), implementation=choice)
    for name in ("out", "value_grad"):
        np.testing.assert_array_equal(actual[name], np.full_like(zeros, 264))


@host
@pytest.mark.parametrize(
    ("kind", "mapping"),
    [
        (AxisType.Auto, {"check_vma": False}),
        (AxisType.Explicit, {}),
        (AxisType.Auto, {"axis_names": {AXIS}}),
        (AxisType.Explicit, {"axis_names": {AXIS}}),
    ],
)
def test_beside_data_and_tensor_axes(kind, mapping):
    devices, spec = jax.devices("cpu"), P("data", AXIS, "model")
    mesh = jax.make_mesh((2, 2, 2), ("data", AXIS, "model"), (kind,) * 3, devices=devices)
    arrays = small() | {"scale": np.float32(0.3)}
    expected = run(arrays, is_causal=True)
    shardings = {name: NamedSharding(mesh, spec if x.ndim else P()) for name, x in arrays.items()}
    function = over_mesh(mesh, SEQUENCE if "axis_names" in mapping else spec, **mapping)
    with jax.set_mesh(mesh):
        actual = run(jax.device_put(arrays, shardings), function=function, is_causal=True)
    assert_same(actual, expected, np.float32)


def loss_of(attend, **options):
    return lambda x: jnp.sin(attend(x, jnp.cos(x), x * x, is_causal=True, **options)).sum()


def in_checkpointed_scan(loss):
    layer = jax.checkpoint(loss, policy=jk.save_attention)
    return jax.grad(lambda x: jax.lax.scan(lambda y, _: (y + layer(x * y), None), 0.5, length=2)[0])


TRANSFORMATIONS = {
    "vmap": lambda loss: lambda x: jax.vmap(jax.grad(loss))(jnp.stack([x, 2 * x])),
    "scan": in_checkpointed_scan,
    "grad of grad": lambda loss: jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum()),
    "hessian": jax.hessian,
    "jacfwd": jax.jacfwd,
}


@host
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    x = small(6, H=1, K=1, D=2, batch=(1,))["query"]
    options = {"implementation": "xla" if name == "jacfwd" else None}
    actual, expected = (
        jax.jit(TRANSFORMATIONS[name](loss_of(attend, **options)))(x)
        for attend in (over_mesh(mesh_of(2)), jk.dot_product_attention)
    )
    assert_same(actual, expected, np.float32)


@host
def test_eager_with_no_batch_axis_and_strict_promotion():
    arrays = small(batch=(), dtype=jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        actual = both_passes(arrays, over_mesh(mesh_of(2), P(AXIS)))
    assert_right(actual, arrays)


def test_snippets_in_the_docs_run():
    text = (Path(__file__).parents[2] / "docs/guide/ring-attention.md").read_text(encoding="utf-8")
    snippets = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert snippets
    exec("\n".join(snippets), {})


def test_mesh_of_one_device(implementation):
    mesh = mesh_of(1, "gpu" if implementation else "cpu")
    arrays = inputs(200, H=4, K=2) | {"segment_ids": segments(200)}
    check(over_mesh(mesh), arrays, implementation, is_causal=True)


@pytest.mark.parametrize(
    ("options", "has_segments"),
    [
        pytest.param({}, False, marks=pytest.mark.gpu),
        pytest.param({"is_causal": True}, False, marks=pytest.mark.gpu),
        ({"local_window_size": (170, 30)}, True),
    ],
)
def test_all_blocks_on_one_device(implementation, kernel_path, options, has_segments):
    arrays = with_residual_grad(inputs(4 * 136, H=2, K=1))
    arrays |= {"segment_ids": segments(4 * 136)} if has_segments else {}
    actual = run_under_vmap(4, arrays, implementation=implementation, **options)
    assert_right(actual, arrays, **options)
