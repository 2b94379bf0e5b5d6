"""The choice of kernel or reference, and export, in programs lowered for CUDA and not run."""

import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from attention_trial import both_passes, inputs
from jaxkern import _extension
from jaxkern._mechanism import dispatch
from lowering import custom_calls, lower, parse
from registry import ROWS
from registry.contract_row import both_passes as both_passes_of
from registry.marks import rows_with_kernels
from rounding import assert_same

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]


def fake_gpu(capability):
    return types.SimpleNamespace(
        compute_capability=capability, device_kind="Some GPU", local_hardware_id=0
    )


@pytest.fixture
def row(request):
    """One function judges the GPU and the driver for all, so each case takes one operation."""
    return next(row for row in ROWS if row.name == request.param)


@pytest.mark.parametrize(
    ("row", "capability", "driver", "cause"),
    [
        ("attention", "7.5", 13000, "Some GPU has 7.5"),
        ("cached_attention", "9.0", 11080, "driver supports only CUDA 11.8"),
        ("quantized_linear", "9.0", None, "not built"),
    ],
    indirect=["row"],
)
def test_unfit_machine_warns_or_raises(row, extension, monkeypatch, capability, driver, cause):
    monkeypatch.setattr(_extension, "local_gpus", lambda: [fake_gpu(capability)])
    monkeypatch.setattr(extension, "driver_version", lambda: driver)
    if driver is None:
        monkeypatch.setattr(_extension, "kernels", None)
        monkeypatch.setattr(_extension, "load_failure", "not built")
    with pytest.warns(jk.FallbackWarning, match=cause):
        assert custom_calls(lower(row.bound(None), *row.arguments())) == []
    with pytest.raises(RuntimeError, match=cause):
        lower(row.bound("cuda"), *row.arguments())


@pytest.mark.parametrize(
    ("row", "capability"),
    [("attention", "8.0"), ("layer_norm", "8.9"), ("quantized_linear", "10.0"), ("rope", "12.0")],
    indirect=["row"],
)
def test_other_generations_run_the_kernels(row, extension, monkeypatch, capability):
    monkeypatch.setattr(_extension, "local_gpus", lambda: [fake_gpu(capability)])
    monkeypatch.setattr(extension, "driver_version", lambda: 13000)
    monkeypatch.setattr(extension, "load_kernels", lambda device: None)
    assert row.custom_calls[0] in custom_calls(lower(row.bound(None), *row.arguments()))


@pytest.mark.parametrize("row", ["cached_attention"], indirect=True)
def test_driver_of_the_same_major_version_is_enough(row, extension, monkeypatch):
    monkeypatch.setattr(_extension, "local_gpus", lambda: [fake_gpu("9.0")])
    monkeypatch.setattr(extension, "cuda_version", 13020)
    monkeypatch.setattr(extension, "driver_version", lambda: 13000)
    monkeypatch.setattr(extension, "load_kernels", lambda device: None)
    forward = {name for name in row.custom_calls if not name.endswith("_backward")}
    assert set(custom_calls(lower(row.bound("cuda"), *row.arguments()))) == forward


@rows_with_kernels
def test_cuda_is_refused_on_another_back_end(row):
    with pytest.raises(RuntimeError, match="need an NVIDIA GPU"):
        row.bound("cuda")(*row.arguments())


@rows_with_kernels
def test_xla_has_no_custom_call(row):
    assert custom_calls(lower(both_passes_of(row.bound("xla")), *row.arguments())) == []


def export(function, *arguments, platforms=("cuda",)):
    checks = jk.export_checks()
    return jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)(
        *arguments
    )


@rows_with_kernels
def test_export_for_two_platforms_runs_the_reference_on_the_cpu(row):
    function, arguments = both_passes_of(row.bound(None)), row.arguments()
    exported = export(function, *arguments, platforms=("cpu", "cuda"))
    assert set(custom_calls(exported.mlir_module())) == {*row.custom_calls, *row.backward_calls}
    assert_same(exported.call(*arguments), jax.jit(function)(*arguments), row.dtype)


@rows_with_kernels
def test_export_needs_the_checks(row):
    with pytest.raises(ValueError, match="|".join(row.custom_calls)):
        jax.export.export(jax.jit(row.bound(None)), platforms=["cuda"])(*row.arguments())


@rows_with_kernels
@pytest.mark.parametrize("manual", [True, False], ids=["shard_map", "explicit"])
def test_export_over_devices_hands_the_kernel_one_shard(row, manual):
    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    shapes = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
        for shape, dtype, spec in zip(row.shapes, row.dtypes, row.specs, strict=True)
    ]
    function = row.bound("cuda")
    if manual:
        function = jax.shard_map(function, in_specs=row.specs, out_specs=row.result_specs)
    with jax.sharding.use_abstract_mesh(mesh):
        text = export(both_passes_of(function), *shapes).mlir_module()
    text = re.sub(r" loc\(.*", "", text)
    first = shapes[0].sharding.shard_shape(shapes[0].shape)
    for name in row.calls_with_known_shards:
        shard = "x".join(map(str, row.shard_read_by(name) or first))
        assert next(iter(parse(text, name)[1].values())).startswith(f"{shard}x")


def test_auto_axes_hand_the_kernel_one_shard(monkeypatch):
    # The compiler asks for the shard's program, so that takes a CPU compilation to see.
    seen = []

    def spy(call, *shards):
        seen.append(shards[0].shape)
        return dispatch.run_reference(call, *shards)

    monkeypatch.setattr(dispatch, "use_kernel", lambda *_: True)
    monkeypatch.setattr(dispatch, "run_kernel", spy)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    arrays = jax.device_put(inputs(5), NamedSharding(mesh, P("x", None, "y")))
    jax.jit(lambda x: both_passes(x)).lower(arrays).compile()
    assert seen[-2:] == [(1, 5, 1, 64)] * 2


def test_symbolic_shapes_export_the_reference():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 2, 8"), jnp.bfloat16)
    with pytest.warns(jk.FallbackWarning, match="fixed shapes"):
        exported = export(
            lambda x: jk.dot_product_attention(x, x, x), shape, platforms=("cpu", "cuda")
        )
    x = inputs(D=8)["query"]
    assert_same(exported.call(x), jk.dot_product_attention(x, x, x), x.dtype)
