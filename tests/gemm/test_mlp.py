"""`mlp` and `linear` in training, both as one operation and as XLA's GEMMs around a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import gemm_trial
import jaxkern as jk
from gemm_oracle import GATES
from gemm_trial import BF16, F16, F32, at_any_size, check_mlp, dense, kept_for_backward
from kernel_paths import for_kernels
from lowering import custom_calls, lower
from meshes import auto_or_explicit, collectives, make_mesh, place
from rounding import assert_same

FUSED = at_any_size(gemm_trial.mlp)
both_routes = pytest.mark.parametrize("mlp", [FUSED, gemm_trial.mlp], ids=["fused", "steps"])


@both_routes
@pytest.mark.parametrize(
    ("sizes", "dtype", "form", "options"),
    [
        ((70, 40, 56), BF16, "pair", {}),
        ((9, 24, 16), F16, "packed", {"gate_first": True, "activation": "gelu"}),
        ((33, 16, 24), BF16, "ungated", {"activation": "relu2"}),
        *for_kernels(
            ((2100, 1160, 392), BF16, "packed", {}),
            ((517, 64, 520), F16, "ungated", {"activation": "gelu_tanh"}),
        ),
    ],
)
def test_values_and_gradients(mlp, sizes, dtype, form, options, implementation):
    check_mlp(mlp, dense(*sizes, dtype, form, bias=True), implementation, **options)


@pytest.mark.parametrize("activation", [*for_kernels(*GATES[:-1]), GATES[-1]])
def test_every_gate_in_the_epilogues(activation, implementation):
    check_mlp(FUSED, dense(70, 40, 56, BF16, gain=4), implementation, activation=activation)


@pytest.mark.parametrize("activation", ["identity", "sigmoid", *for_kernels("relu", "quick_gelu")])
def test_linear_with_its_epilogue(activation, implementation):
    arrays = dense(150, 72, 264, BF16, "ungated", bias=True)
    arrays = {k: arrays[k] for k in ("x", "weight_in", "bias_in")} | {"weight_out": np.eye(264)}

    def layer(x, weight_in, bias_in, weight_out, gated, **options):
        return jnp.dot(jk.linear(x, weight_in, bias_in, **options), weight_out.astype(x.dtype))

    check_mlp(at_any_size(layer), arrays, implementation, activation=activation)


@pytest.mark.host
@both_routes
@pytest.mark.parametrize(
    ("form", "kept"), [("pair", [56, 56]), ("packed", [112]), ("ungated", [56])]
)
def test_the_backward_pass_keeps_the_preactivation_alone(mlp, form, kept):
    options = {"activation": "silu", "gated": form != "ungated"}
    sizes = kept_for_backward(mlp, dense(1000, 40, 56, BF16, form), **options)
    assert sizes == [1000 * width for width in kept]


@pytest.mark.host
@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(
    ("tokens", "width", "dtype", "is_fused"),
    [
        (4096, 4096, BF16, True),
        (16, 4096, BF16, False),
        (4096, 4100, BF16, False),
        (4096, 4096, F32, False),
    ],
)
def test_xla_multiplies_where_it_is_as_fast(tokens, width, dtype, is_fused):
    shapes = [jax.ShapeDtypeStruct(x, dtype) for x in ((tokens, 64), (64, 2 * width), (width, 64))]

    def loss(x, first, second):
        return jk.mlp(x, first, None, second, activation="silu", gated=True).sum()

    calls = set(custom_calls(lower(jax.value_and_grad(loss, (0, 1, 2)), *shapes)))
    expected = ("gemm_activation", "gemm_activation_grad")
    expected = expected if is_fused else ("gated_activation_forward", "gated_activation_backward")
    assert calls == {f"jaxkern_{name}" for name in expected}


@pytest.mark.host
@pytest.mark.usefixtures("extension")
def test_inference_writes_no_preactivation():
    block = functools.partial(FUSED, activation="silu", gated=True)
    assert "preactivation" not in lower(lambda x: block(**x), dense(8, 8, 8, BF16))


@pytest.mark.host
def test_entries_of_a_vmap_share_one_gradient_of_the_weights():
    arrays = dense(8, 256, 256, BF16) | {"x": np.zeros((64, 8, 256), BF16)}

    def loss(arrays):
        def each(x):
            return FUSED(**arrays | {"x": x}, activation="silu", gated=True)

        return jax.vmap(each)(arrays["x"]).astype(F32).sum()

    assert "64x256x256" not in jax.jit(jax.grad(loss)).lower(arrays).as_text()


@pytest.mark.host
@auto_or_explicit
@pytest.mark.parametrize("form", ["pair", "packed"])
def test_tensor_and_data_parallel(kind, form):
    arrays = dense(8, 16, 32, BF16, form, bias=True)
    layouts = {"x": P("data"), "weight_out": P("model"), "bias_out": P()}
    specs = [layouts.get(k, P(*[None] * (x.ndim - 1), "model")) for k, x in arrays.items()]
    placed = dict(zip(arrays, place(make_mesh(kind), arrays.values(), specs), strict=True))

    @jax.jit
    def run(arrays):
        out, pull_back = jax.vjp(lambda x: FUSED(**x, activation="silu", gated=True), arrays)
        return out, pull_back(out)

    assert_same(run(placed), run(arrays), BF16)
    exchanged = {name for name, _ in collectives(run.lower(placed).compile().as_text())}
    assert exchanged == {"all-reduce"} or form == "packed"


@pytest.mark.host
@auto_or_explicit
@pytest.mark.parametrize("features", ["model", None], ids=["x-split-too", "x-whole"])
def test_a_row_parallel_linear_sums_before_its_activation(kind, features):
    arrays = dense(8, 32, 16, BF16, "ungated", bias=True)
    arrays = {"x": arrays["x"], "weight": arrays["weight_in"], "bias": arrays["bias_in"]}
    specs = P("data", features), P("model"), P()
    placed = dict(zip(arrays, place(make_mesh(kind), arrays.values(), specs), strict=True))

    @jax.jit
    def run(arrays):
        out, pull_back = jax.vjp(lambda x: at_any_size(jk.linear)(**x, activation="gelu"), arrays)
        return out, pull_back(out)

    assert_same(run(placed), run(arrays), BF16)
    if features:  # Else the gradient of x is gathered.
        moved = collectives(run.lower(placed).compile().as_text())
        assert {name for name, _ in moved} == {"all-reduce"}


@pytest.mark.host
def test_a_pair_of_quantized_weights():
    arrays = dense(5, 32, 32, F32, bias=True)
    quantized = {k: jk.quantize(x, group_size=32) for k, x in arrays.items() if "weight" in k}
    plain = {name: jk.dequantize(x) for name, x in quantized.items()}
    block = functools.partial(gemm_trial.mlp, activation="clamped_swiglu", gated=True)
    assert_same(block(**arrays | quantized), block(**arrays | plain), F32)
