"""Both losses with their classes split over devices: values, gradients and what is exchanged."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_batching import sequential_vmap
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from jaxkern._ops.loss.cross_entropy import split_kernels
from jaxkern._ops.loss.reference import vocab_parallel
from jaxkern._ops.loss.reference.cross_entropy import Options
from lowering import custom_calls
from meshes import (
    AUTO,
    EXPLICIT,
    auto_or_explicit,
    collectives,
    first_operands,
    make_mesh,
    partitioned_with_kernels,
    place,
)
from rounding import EXACT_ROUNDING, assert_same
from row_trial import (
    FLOATS,
    assert_results,
    cross_entropy,
    linear_cross_entropy,
    run_on_cpu,
    with_padded_classes,
    with_padded_rows,
    without_padded_classes,
)

BF16, F16, F32, _ = FLOATS
OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.03, "softcap": 3.0}
SPECS = {"logits": P("data", "model"), "weight": P("model"), "bias": P("model")}
MODES = {"auto": AUTO, "explicit": EXPLICIT, "manual": EXPLICIT, "unchecked": EXPLICIT}


def modes(*names):
    return lambda test: pytest.mark.host(pytest.mark.parametrize("mode", names or MODES)(test))


def spec_of(name, array, specs=SPECS):
    return specs.get(name.removesuffix("_grad"), P("data") if array.ndim else P())


def loss_of(case, mode, implementation=None):
    """The case's loss as a function of a dictionary of whole arrays."""
    function = functools.partial(
        getattr(jk, case.function), **case.options, implementation=implementation
    )
    if mode in ("auto", "explicit"):
        return lambda arrays: function(**arrays)

    def on_each_device(arrays):
        return function(**arrays, axis_name="model")

    # A reduced loss covers the tokens that a device sees, so each gets them all.
    out_spec = spec_of("out", case.arrays["out_grad"])
    specs = {x: spec_of(x, y) for x, y in case.arrays.items() if x != "out_grad"}
    specs = {x: y if x in SPECS else out_spec for x, y in specs.items()}
    options = {"in_specs": (specs,), "out_specs": out_spec, "check_vma": mode == "manual"}
    return lambda arrays: jax.shard_map(on_each_device, **options)(jax.reshard(arrays, specs))


def both_passes(loss, arrays):
    arguments = {name: x for name, x in arrays.items() if name != "out_grad"}
    labels = {"labels": arguments.pop("labels")}
    out, vjp = jax.vjp(lambda floating: loss(floating | labels), arguments)
    return {"out": out} | {f"{name}_grad": x for name, x in vjp(arrays["out_grad"])[0].items()}


def placed(case, mesh, specs=SPECS):
    shardings = {x: NamedSharding(mesh, spec_of(x, y, specs)) for x, y in case.arrays.items()}
    return jax.device_put(case.arrays, shardings)


def check(cases, mode, implementation=None, specs=SPECS, kind=None):
    """Holds the results on a mesh of 2 x 4 against the oracle, and returns them."""
    mesh = make_mesh(kind or MODES[mode], (2, 4))
    losses = [loss_of(case, mode, implementation) for case in cases]
    program = jax.jit(
        lambda arrays: list(map(both_passes, losses, arrays)), compiler_options=EXACT_ROUNDING
    )
    with jax.set_mesh(mesh):
        actual = jax.device_get(program([placed(case, mesh, specs) for case in cases]))
    for case, results in zip(cases, actual, strict=True):
        assert_results(case, results, results, case.exact())
    return actual


def awkward(dtype, classes=40, **options):
    """Bad labels, dirty rows that do not count, quarters of padding and quarters far apart."""
    case = cross_entropy((72, classes), dtype, **options)
    logits, labels = case.arrays["logits"], case.arrays["labels"]
    labels[:9] = -1, classes, -100, -100, 2**31 - 1, -(2**31), 1, 1, classes - 1
    logits[2], logits[3, ::2], case.arrays["out_grad"][3] = np.nan, np.inf, np.nan
    logits[6, classes // 2 :] = -np.inf
    logits[7, classes // 2 :], logits[7, : classes // 2] = -np.inf, logits[7, : classes // 2] - 200
    logits[8, : classes // 4] += 200
    logits[10, 1], logits[11, -1], logits[12], labels[10:14] = (
        np.nan,
        np.inf,
        -np.inf,
        (2, 2, 2, -1),
    )
    case.arrays["out_grad"][10:14] = 0
    return case


@modes()
def test_each_option_alone_and_all_together(mode):
    alone = [{}, *({x: y} for x, y in OPTIONS.items()), {"label_smoothing": 1}]
    cases = [cross_entropy((70, 44), F32, **x) for x in [OPTIONS, *alone * (mode == "auto")]]
    check(
        [*cases, cross_entropy((70, 4), BF16, ignore_index=0).given(labels=np.arange(70) % 4)], mode
    )


@modes("auto", "manual")
@pytest.mark.parametrize("chosen", [None, "xla"])
def test_bad_labels_padding_and_dirty_ignored_rows(mode, chosen):
    cases = [awkward(F32), awkward(BF16, **OPTIONS), awkward(F32, label_smoothing=0.1)]
    for results in check(cases, mode, chosen):
        for result in results.values():
            assert np.isnan(result[[0, 1, 4, 5]]).all()
            assert not result[2:4].any()


@modes("explicit", "manual")
@pytest.mark.parametrize("chosen", [None, "xla"])
def test_a_padded_vocabulary_gives_the_unpadded_results(mode, chosen):
    # The last piece is all padding, and the one before it partly.
    plain = cross_entropy((8, 7), F32, **OPTIONS)
    linear = linear_cross_entropy((8, 4), 7, F32, extras=True, **OPTIONS)
    padded = check([with_padded_classes(x, 12) for x in (plain, linear)], mode, chosen)
    for results, expected in zip(padded, run_on_cpu([plain, linear]), strict=True):
        assert_same(without_padded_classes(results, 7), expected, F32)


@modes("auto", "manual")
@pytest.mark.parametrize("chosen", [None, "xla"])
def test_a_weight_or_cotangent_of_zero_marks_padding(mode, chosen):
    linear = functools.partial(linear_cross_entropy, (16, 4), 8, F32, extras=True, **OPTIONS)
    cases = [
        with_padded_rows(cross_entropy((16, 8), F32, **OPTIONS), "out_grad"),
        with_padded_rows(linear(reduction="none"), "out_grad"),
        with_padded_rows(linear(), "token_weights"),
    ]
    for results in check(cases, mode, chosen):
        assert all(np.isfinite(x).all() for name, x in results.items() if name != "out")


@modes()
def test_linear_with_every_option(mode):
    options = {"extras": True, "chunk_size": 16, **OPTIONS}
    pairs = [("sum", F16)] if mode == "unchecked" else [("none", F32), ("mean", BF16)]
    check([linear_cross_entropy((70, 24), 68, x, reduction=y, **options) for y, x in pairs], mode)


@modes("explicit", "manual")
def test_linear_through_the_bare_reference(mode):
    check([linear_cross_entropy((70, 8), 68, F32, extras=True, chunk_size=16)], mode, "xla")


@pytest.mark.host
@auto_or_explicit
@pytest.mark.parametrize("spec", [P("model", "data"), P(("data", "model"))], ids=str)
def test_fully_sharded_weight(kind, spec):
    case = linear_cross_entropy((70, 8), 64, F32, **OPTIONS)
    check([case], "auto", specs={"weight": spec}, kind=kind)


@pytest.mark.host
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, (EXPLICIT, AUTO)], ids=str)
def test_classes_over_two_mesh_axes(kind):
    mesh, case = make_mesh(kind), cross_entropy((70, 44), F32, **OPTIONS)
    specs = {"logits": P(None, ("model", "data")), "labels": P(), "out": P()}
    with jax.set_mesh(mesh):
        program = jax.jit(functools.partial(both_passes, loss_of(case, "auto")))
        results = jax.device_get(program(placed(case, mesh, specs)))
    assert_results(case, results, results, case.exact())


@pytest.mark.host
@pytest.mark.parametrize("manual", [("model", "data"), ("model",)], ids=str)
def test_axis_name_over_all_or_some_of_the_axes_that_split_the_classes(manual):
    mesh, case = make_mesh(EXPLICIT), cross_entropy((70, 44), F32, **OPTIONS)
    specs = {"logits": P(None, ("model", "data")), "labels": P(), "out": P()}
    loss = jax.shard_map(
        lambda arrays: jk.cross_entropy(**arrays, **OPTIONS, axis_name=manual),
        in_specs=({"logits": P(None, manual), "labels": P()},),
        out_specs=P(),
        axis_names=set(manual),
    )
    with jax.set_mesh(mesh):
        program = jax.jit(functools.partial(both_passes, loss))
        results = jax.device_get(program(placed(case, mesh, specs)))
    assert_results(case, results, results, case.exact())


@pytest.mark.host
@pytest.mark.parametrize(
    ("mode", "linear"), [("auto", False), ("explicit", True), ("manual", False)]
)
def test_second_derivatives_vmap_and_eager_calls(mode, linear):
    mesh, name = make_mesh(MODES[mode]), "weight" if linear else "logits"
    case = cross_entropy((6, 8), F32, **OPTIONS)
    if linear:
        case = linear_cross_entropy((6, 4), 8, F32, **OPTIONS)

    def derivatives(loss, arrays):
        def total(x):
            return jnp.sin(loss(arrays | {name: x})).sum()

        second = jax.grad(lambda x: jnp.square(jax.grad(total)(x)).sum())(arrays[name])
        return second, jax.vmap(jax.grad(total))(jnp.stack([arrays[name], 2 * arrays[name]]))

    arrays, shards = dict(case.arrays), placed(case, mesh)
    del arrays["out_grad"], shards["out_grad"]
    whole, split = loss_of(case, "auto"), loss_of(case, mode)
    expected = jax.jit(lambda x: (whole(x), derivatives(whole, x)))(arrays)
    with jax.set_mesh(mesh):
        actual = split(shards), jax.jit(functools.partial(derivatives, split))(shards)
    assert_same(actual, expected, F32)


@pytest.mark.host
@pytest.mark.parametrize(
    ("mode", "reduction"),
    [
        *itertools.product(["auto", "explicit", "manual"], [None, "none"]),
        ("auto", "mean"),
        ("explicit", "mean"),
    ],
)
def test_kernels_get_one_piece_and_devices_exchange_only_rows(extension, mode, reduction):
    tokens, features, piece = 3, 10, 77
    case, allowed = cross_entropy((2 * tokens, 4 * piece), BF16, **OPTIONS), {tokens}
    if reduction:
        options = {"extras": True, "reduction": reduction, **OPTIONS}
        case = linear_cross_entropy((2 * tokens, features), 4 * piece, BF16, **options)
        # The mean, the input's gradient, and the weights' gradients over the tokens' devices.
        allowed |= {1, tokens * features, piece, piece * features}
    mesh = make_mesh(MODES[mode], (2, 4))
    with jax.set_mesh(mesh):
        program = functools.partial(both_passes, loss_of(case, mode))
        text = partitioned_with_kernels(program, placed(case, mesh))
    assert set(collectives(text)) <= {("all-reduce", size) for size in allowed}
    assert collectives(text).count(("all-reduce", tokens * features)) == bool(reduction)
    for direction in ("forward", "backward"):
        assert first_operands(text, f"jaxkern_cross_entropy_{direction}") == {(tokens, piece)}


@pytest.mark.host
@auto_or_explicit
def test_logits_of_a_split_projection_stay_split(extension, kind):
    def loss(x, weight):
        return jk.cross_entropy(x @ weight, np.arange(6)).sum()

    mesh, arrays = make_mesh(kind, (1, 4)), (np.ones((6, 10), F32), np.ones((10, 28), F32))
    with jax.set_mesh(mesh):
        arrays = place(mesh, arrays, (P(), P(None, "model")))
        text = partitioned_with_kernels(jax.value_and_grad(loss, 1), *arrays)
    assert set(collectives(text)) == {("all-reduce", 6)}
    assert first_operands(text, "jaxkern_cross_entropy_backward") == {(6, 7)}


@modes("explicit", "manual")
def test_export(extension, mode):
    mesh, case = make_mesh(EXPLICIT), linear_cross_entropy((6, 4), 8, BF16)
    program = jax.jit(functools.partial(both_passes, loss_of(case, mode, "cuda")))
    with jax.set_mesh(mesh):
        export = jax.export.export(program, platforms=["cuda"], disabled_checks=jk.export_checks())
        calls = custom_calls(export(placed(case, mesh)).mlir_module())
    assert calls == ["jaxkern_cross_entropy_forward", "jaxkern_cross_entropy_backward"]


@modes("explicit", "manual")
def test_one_device_and_nothing_to_split(mode):
    # XLA crashes on a `shard_map` with an empty argument and a collective, even in plain JAX.
    empty = [] if mode == "manual" else [((0, 8), 2), ((2, 0), 2)]
    for shape, devices in (((2, 8), 1), *empty):
        arrays = np.ones(shape, F32), np.array([0, -100])[: shape[0]]
        mesh, specs = make_mesh(EXPLICIT, (1, devices)), (P(None, "model"), P())
        loss = jk.cross_entropy
        if mode == "manual":
            loss = functools.partial(loss, axis_name="model")
            loss = jax.shard_map(loss, in_specs=specs, out_specs=P())
        with jax.set_mesh(mesh):
            actual = jax.jit(loss)(*place(mesh, arrays, specs))
        np.testing.assert_array_equal(actual, jk.cross_entropy(*arrays))


@pytest.mark.host
@pytest.mark.parametrize("axis_name", ["other", ("model", "model"), 0, "data"], ids=str)
def test_axis_name_must_be_manual(axis_name):
    x, labels = np.ones((2, 2), F32), np.zeros(2, int)
    for loss in (jk.cross_entropy, functools.partial(jk.linear_cross_entropy, x)):
        loss = functools.partial(loss, axis_name=axis_name)
        with pytest.raises(ValueError, match="enclosing shard_map"):
            loss(x, labels)
        inside = jax.shard_map(loss, in_specs=P(), out_specs=P(), axis_names={"model"})
        with jax.set_mesh(make_mesh(EXPLICIT)), pytest.raises(ValueError, match="model"):
            jax.jit(inside)(x, labels)


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])
def test_pieces_on_one_device(implementation, dtype, options):
    """`vmap` plays four devices, so that one GPU can run the exchange around its kernels."""
    case = awkward(dtype, 4 * 1001, **options)
    settings = Options(-100, **{"label_smoothing": 0.0, "z_loss": 0.0, "softcap": None} | options)
    passes = (split_kernels if implementation else vocab_parallel.Passes)(("pieces",))

    def in_turn(piece_pass):
        return lambda operands, own: sequential_vmap(lambda x: piece_pass(x, own))(operands)

    passes = dataclasses.replace(
        passes,
        piece_forward=in_turn(passes.piece_forward),
        piece_backward=in_turn(passes.piece_backward),
    )

    @jax.jit
    def program(logits, labels, out_grad):
        def piece(logits):
            operands = {"logits": logits, "labels": labels, "loss_grad": out_grad}
            return passes.forward(operands, settings)

        results = jax.vmap(piece, 1, 1, axis_name="pieces")(logits.reshape(len(logits), 4, -1))
        grad = results["logits_grad"].reshape(logits.shape).astype(dtype)
        return {"out": results["loss"].sum(1), "logits_grad": grad}

    actual = jax.device_get(program(**case.arrays))
    assert_results(case, actual, run_on_cpu([case])[0], case.exact())
