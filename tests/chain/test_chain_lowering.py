"""Which calls a chain joins, and where it ends."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from chain_trial import chained_decoder, draw
from jaxkern import _extension
from lowering import custom_calls, lower, steps_of
from meshes import AUTO, make_mesh

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]

chain = jk.inference.chain
NORM, PLAIN, QUANTIZED = "norm_forward", "small_matmul", "quantized_matmul"
ATTENTION = ["rope_append_kv", "decode_attention"]


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def calls(text):
    """In order: a list of steps for each chain, and the name of any other product or kernel."""
    found = []
    for line in text.splitlines():
        if steps := steps_of(line):
            found.append([x.removeprefix("jaxkern_") for x in steps])
        else:
            found += re.findall(r"(?<=@jaxkern_)\w+|dot_general", line)
    return found


def chained(function, *arguments):
    return calls(lower(chain(function), *arguments))


def decoder_text(arrays):
    return lower(lambda arrays: chained_decoder(**arrays), arrays)


@pytest.mark.parametrize(("kind", "gemm"), [("plain", PLAIN), ("int4", QUANTIZED)])
def test_the_layers_of_a_decoder_are_one_call_that_writes_its_caches_in_place(kind, gemm):
    text = decoder_text(draw(kind))
    assert calls(text) == [[NORM, gemm, *ATTENTION, gemm, NORM, gemm, gemm] * 2]
    assert text.count("#stablehlo.output_operand_alias") == 4


def test_a_long_chain_leaves_enough_calls_for_a_cuda_graph():
    chains = calls(decoder_text(draw(layers=15, width=32, capacity=16)))
    assert [len(x) for x in chains] == [24] * 5


def test_large_results_are_not_kept_together():
    def norms(x):
        return jk.rms_norm(jk.rms_norm(jk.rms_norm(x)))

    assert chained(norms, bf16(1024, 4096)) == [[NORM] * 3]
    assert chained(norms, bf16(4096, 4096)) == [NORM] * 3


def test_only_an_operation_on_a_result_ends_a_chain():
    def function(x, scale):
        x = jk.rms_norm(jk.rms_norm(x).reshape(8, 64), scale + 1)
        return jk.rms_norm(jk.rms_norm(x + 1))

    assert chained(function, bf16(4, 128), bf16(64)) == [[NORM] * 2] * 2
    assert chained(lambda x: jk.rms_norm(jk.rms_norm(x).T), bf16(8, 8)) == [NORM] * 2


def test_a_broadcast_that_transposes_is_no_reshape():
    def function(x):
        return jk.rms_norm(jax.lax.broadcast_in_dim(jk.rms_norm(x), (64, 4), (1, 0)))

    assert chained(function, bf16(4, 64)) == [NORM] * 2


def test_a_weight_never_comes_from_the_chain_that_reads_it_early():
    def scaled(x, scale):
        return jk.rms_norm(x, jk.rms_norm(scale))

    assert chained(scaled, bf16(4, 64), bf16(64)) == [NORM] * 2


def test_a_step_that_may_read_an_overwritten_buffer_starts_a_new_chain():
    def function(qkv, keys, other):
        out, *_ = jk.inference.cached_attention(qkv, keys, keys, 3, heads=1)
        return jk.decode_attention(out.reshape(2, 1, 1, 64), other, other, 8)

    qkv, keys = bf16(2, 1, 192), bf16(2, 8, 1, 64)
    assert chained(function, qkv, keys, keys) == [ATTENTION, ATTENTION[1]]
    assert chained(function, qkv, keys, bf16(2, 9, 1, 64)) == [[*ATTENTION, ATTENTION[1]]]


@pytest.mark.parametrize(
    ("x", "weight", "use"),
    [
        (bf16(65, 64), bf16(64, 64), lambda w: w),
        (bf16(4, 60), bf16(60, 64), lambda w: w),
        (bf16(4, 64), bf16(64, 72), lambda w: w),
        (bf16(4, 256), bf16(256, 16), lambda w: w),
        (bf16(4, 64), bf16(64, 64), jnp.transpose),
        (jax.ShapeDtypeStruct((4, 64), np.float32), bf16(64, 64), lambda w: w),
    ],
    ids=["many tokens", "odd rows", "odd columns", "narrow", "computed", "float32"],
)
def test_a_product_that_the_kernel_does_not_suit_stays_with_xla(x, weight, use):
    assert chained(lambda x, w: jk.rms_norm(x) @ use(w), x, weight) == [NORM, "dot_general"]


def test_a_product_alone_stays_with_xla():
    found = chained(functools.partial(jk.linear, activation="gelu"), bf16(4, 64), bf16(64, 64))
    assert found == ["dot_general", "bias_activation_forward"]


@pytest.mark.parametrize(
    ("finish", "fuses"),
    [
        (lambda y, bias: jk.bias_activation(y, bias, activation="relu"), True),
        (lambda y, bias: (y, jk.bias_activation(y, bias, activation="relu")), False),
        (lambda y, bias: jk.bias_activation(y.reshape(8, 32), bias[:32], activation="relu"), False),
        (lambda y, bias: jk.gated_activation(y, bias=bias, activation="silu"), True),
        (lambda y, bias: jk.gated_activation(y.reshape(8, 32), activation="silu"), False),
    ],
    ids=["bias", "two uses", "other columns", "gate", "other halves"],
)
def test_an_activation_is_an_epilogue_if_it_alone_takes_the_columns(finish, fuses):
    def layer(x, weight, bias):
        return finish(jk.rms_norm(x) @ weight, bias)

    joined, *rest = chained(layer, bf16(4, 64), bf16(64, 64), bf16(64))
    assert (joined, len(rest)) == ([NORM, PLAIN], 0 if fuses else 1)


def test_unused_steps_are_dropped():
    def function(x):
        y = jk.rms_norm(jk.rms_norm(x))
        return y, jk.rms_norm(y)

    assert calls(lower(lambda x: chain(function)(x)[0], bf16(4, 64))) == [[NORM] * 2]


def _two_norms(x):
    return jk.layer_norm(jk.rms_norm(x))


def test_an_export_has_no_chain():
    export = jax.export.export(
        jax.jit(chain(_two_norms)), platforms=["cuda"], disabled_checks=jk.export_checks()
    )
    assert custom_calls(export(bf16(4, 64)).mlir_module()) == ["jaxkern_norm_forward"] * 2


def test_other_gpus_have_no_chain(monkeypatch):
    a100 = types.SimpleNamespace(compute_capability="8.0", local_hardware_id=0)
    monkeypatch.setattr(_extension, "local_gpus", lambda: [a100])
    monkeypatch.setattr(_extension, "obstacle", lambda gpus: None)
    monkeypatch.setattr(_extension, "load_kernels", lambda gpus: None)
    assert chained(_two_norms, bf16(4, 64)) == [NORM] * 2


def test_asking_for_the_reference_gives_no_kernel():
    def function(x, weight):
        with jk.default_implementation("xla"):
            return jk.linear(jk.linear(x, weight), weight)

    assert chained(function, bf16(4, 64), bf16(64, 64)) == ["dot_general"] * 2


def test_a_machine_that_cannot_run_the_kernels_gets_no_chain(monkeypatch):
    monkeypatch.setattr(_extension, "obstacle", lambda gpus: "the driver is too old")
    with pytest.warns(jk.FallbackWarning, match="too old"):
        found = chained(lambda x, w: jk.rms_norm(x) @ w @ w, bf16(4, 64), bf16(64, 64))
    assert found == ["dot_general"] * 2


def test_a_weight_that_all_devices_share_joins_inside_shard_map():
    specs = {"in_specs": (jax.P("model"), jax.P()), "out_specs": jax.P("model")}
    function = jax.shard_map(chain(lambda x, w: jk.rms_norm(x) @ w), mesh=make_mesh(AUTO), **specs)
    assert calls(lower(function, bf16(4, 64), bf16(64, 64))) == [[NORM, PLAIN]]


def test_a_chain_inside_shard_map_ends_at_a_collective():
    def layer(x, weight):
        return _two_norms(jax.lax.psum(jk.rms_norm(x) @ weight, "model"))

    specs = {"in_specs": (jax.P(None, "model"), jax.P("model")), "out_specs": jax.P()}
    function = jax.shard_map(chain(layer), mesh=make_mesh(AUTO), **specs)
    assert calls(lower(function, bf16(4, 128), bf16(128, 64))) == [[NORM, PLAIN], [NORM] * 2]


def test_a_fallback_in_a_chain_warns_once():
    def function(query, keys):
        return jk.rms_norm(jk.decode_attention(query, keys, keys, 8))

    with pytest.warns(jk.FallbackWarning, match="head sizes up to") as caught:
        found = chained(function, bf16(2, 1, 1, 300), bf16(2, 8, 1, 300))
    assert len(caught) == 1
    assert set(found) == {"dot_general", NORM}
