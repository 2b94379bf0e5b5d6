"""The custom calls of the norms, softmaxes and losses, read without running them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import row_trial as trial
from lowering import custom_calls, lower, parse
from rounding import assert_same

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]

BF16, SHAPE = jnp.bfloat16, (2, 3, 8)


def lower_case(case):
    return lower(lambda arrays: case.both_passes(arrays, "cuda"), case.arrays)


def buffers(text, name):
    """The names of a call's operands and results, without the workspace."""
    _, operands, results = parse(text, f"jaxkern_{name}")
    *results, last = results
    assert last == "workspace"
    return f"{' '.join(operands)} -> {' '.join(results)}"


CALLS = [
    (
        trial.norm("layer_norm", SHAPE, BF16, begin_axis=1),
        "norm",
        "x scale bias -> out mean variance",
        "x scale mean variance out_grad -> x_grad scale_grad bias_grad",
    ),
    (
        trial.norm("rms_norm", SHAPE, BF16, BF16),
        "norm",
        "x scale -> out variance",
        "x scale variance out_grad -> x_grad scale_grad",
    ),
    (
        trial.norm("add_layer_norm", SHAPE, BF16, without=("scale", "bias")),
        "norm",
        "x residual input_bias -> out total mean variance",
        "total mean variance total_grad out_grad -> x_grad input_bias_grad",
    ),
    (
        trial.norm("add_rms_norm", SHAPE, BF16, residual=np.float32),
        "norm",
        "x residual scale -> out total variance",
        "total scale variance total_grad out_grad -> x_grad residual_grad scale_grad",
    ),
    (
        trial.softmax("softmax", SHAPE, BF16, (3, 1), np.float32),
        "softmax",
        "x mask -> out",
        "x mask out_grad -> x_grad",
    ),
    (
        trial.softmax("log_softmax", SHAPE, BF16, (2, 1, 1), axis=0),
        "strided_softmax",
        "x mask -> out",
        "x mask out_grad -> x_grad",
    ),
    (
        trial.attention_softmax(SHAPE, BF16, (8,), (3, 8), frozen=("bias",), is_causal=True),
        "attention_softmax",
        "x bias mask -> out",
        "x bias mask out_grad -> x_grad",
    ),
    (
        trial.cross_entropy(SHAPE, BF16),
        "cross_entropy",
        "logits labels -> loss maximum log_sum",
        "logits labels maximum log_sum loss_grad -> logits_grad",
    ),
]
every_call = pytest.mark.parametrize(
    ("case", "name", "forward", "backward"), CALLS, ids=[x[0].function for x in CALLS]
)


@every_call
def test_both_passes_are_two_custom_calls_and_no_other_kernel(case, name, forward, backward):
    text = lower_case(case)
    assert custom_calls(text) == [f"jaxkern_{name}_forward", f"jaxkern_{name}_backward"]
    assert buffers(text, f"{name}_forward") == forward
    assert buffers(text, f"{name}_backward") == backward
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {"custom_call", "reshape"}


@every_call
def test_forward_alone_writes_no_statistics(case, name, forward, backward):
    arguments = {x: y for x, y in case.arrays.items() if not x.endswith("_grad")}
    text = lower(lambda xs: getattr(jk, case.function)(**xs, **case.options), arguments)
    statistics = " (mean|variance|maximum|log_sum)"
    assert buffers(text, f"{name}_forward") == re.sub(statistics, "", forward)


def test_unused_statistics_and_gradients_are_left_out():
    def loss(x, scale, bias):
        out, _, variance = jk.layer_norm(x, scale, bias, return_stats=True)
        return out.sum() + variance.sum()

    arguments = [
        trial.norm("layer_norm", SHAPE, np.float32).arrays[x] for x in ("x", "scale", "bias")
    ]
    assert buffers(lower(loss, *arguments), "norm_forward") == "x scale bias -> out variance"
    backward = buffers(lower(jax.grad(loss, 2), *arguments), "norm_backward")
    assert backward == "x scale mean variance out_grad variance_grad -> x_grad bias_grad"


def test_label_smoothing_saves_how_many_classes_exist():
    text = lower_case(trial.cross_entropy(SHAPE, BF16, label_smoothing=0.1))
    saved = "maximum log_sum class_count"
    assert buffers(text, "cross_entropy_forward") == f"logits labels -> loss {saved}"
    backward = f"logits labels {saved} loss_grad -> logits_grad"
    assert buffers(text, "cross_entropy_backward") == backward


def test_workspaces(extension):
    def size(text, name):
        return int(parse(text, f"jaxkern_{name}")[2]["workspace"].split("x")[0])

    case = trial.norm("rms_norm", (2, 3, 5, 600), BF16)
    text = lower_case(case)
    assert size(text, "norm_forward") == extension.row_workspace(30, 600)
    assert size(text, "norm_backward") == extension.norm_backward_workspace(1, 30, 600, 4)

    axes = ({"x": 0, "out_grad": 0, "scale": None},)
    text = lower(jax.vmap(jax.vmap(lambda x: case.both_passes(x, "cuda"), axes), axes), case.arrays)
    _, operands, results = parse(text, "jaxkern_norm_backward")
    assert (operands["scale"], results["scale_grad"]) == ("1x1x1x600xf32", "2x3x1x600xf32")
    assert size(text, "norm_backward") == extension.norm_backward_workspace(6, 5, 600, 4)

    text = lower_case(trial.softmax("softmax", (2, 600, 3, 5), BF16, axis=1))
    assert size(text, "strided_softmax_backward") == extension.strided_softmax_workspace(2, 600, 15)


def test_causality_and_window_fold_into_two_bounds():
    def attributes(**options):
        text = lower_case(trial.attention_softmax(SHAPE, BF16, scale=0.5, **options))
        found = [parse(text, name)[0] for name in custom_calls(text)]
        assert found[0] == found[1]
        return {name: value.split()[0] for name, value in found[0].items()}

    plain = {"scale": "5.000000e-01", "query_offset": "0"}
    assert attributes() == plain
    assert attributes(is_causal=True) == plain | {"right": "0"}
    assert attributes(local_window_size=(4, 2)) == plain | {"left": "4", "right": "2"}
    assert attributes(local_window_size=4, is_causal=True) == plain | {"left": "4", "right": "0"}


def test_traced_values_are_operands_and_are_never_expanded():
    case = trial.attention_softmax((4, 2, 3, 8), BF16, (8,), (3, 1), alibi=True)
    text = lower_case(case.given(scale=np.float16(1), query_offset=np.zeros(4, np.int8)))
    attributes, operands, _ = parse(text, "jaxkern_attention_softmax_forward")
    assert attributes == {}
    assert operands == {
        "x": "4x2x3x8xbf16",
        "bias": "1x1x1x8xf32",
        "mask": "1x1x3x1xi1",
        "scale": "1xf32",
        "alibi_slopes": "1x2xf32",
        "query_offset": "4xi32",
    }
    backward = "x bias mask scale alibi_slopes query_offset out_grad -> x_grad logit_grad"
    assert buffers(text, "attention_softmax_backward") == backward


@pytest.mark.parametrize(
    ("dtype", "calls"),
    [(BF16, ["gemm_logits", "logits_grad"]), (np.float32, ["cross_entropy_forward"])],
)
def test_linear_loss_overwrites_each_chunk_of_logits(dtype, calls):
    text = lower_case(trial.linear_cross_entropy((10, 8), 6, dtype, chunk_size=4))
    assert custom_calls(text) == [f"jaxkern_{name}" for name in calls] * 2
    overwriting = [x for x in text.splitlines() if f"@jaxkern_{calls[-1]}(" in x]
    assert ["operand_index = 0" in x for x in overwriting] == [True, True]
    assert "10x6x" not in text


@pytest.mark.parametrize(
    "case",
    [trial.cross_entropy(SHAPE, np.float64), trial.linear_cross_entropy(SHAPE, 5, np.float64)],
    ids=lambda case: case.function,
)
def test_float64_loss_warns_once_or_raises(case):
    with jax.enable_x64():
        with pytest.warns(jk.FallbackWarning, match=f"{case.function}.*float64") as caught:
            assert custom_calls(lower(lambda x: case.both_passes(x, None), case.arrays)) == []
        assert len(caught) == 1
        with pytest.raises(ValueError, match="the logits are float64"):
            lower_case(case)


@pytest.mark.parametrize(("shape", "axis"), [((2**15, 2**15), None), ((2, 2**15, 2**15), 0)])
def test_rows_too_long_for_the_kernels(shape, axis):
    with pytest.raises(ValueError, match=f"below 2..30 elements, but one has {2**30}"):
        lower(
            lambda x: jk.softmax(x, axis, implementation="cuda"), jax.ShapeDtypeStruct(shape, BF16)
        )


def test_too_many_mapped_weights_for_the_kernels():
    x = jax.ShapeDtypeStruct((2**29, 2), BF16)
    with pytest.raises(ValueError, match=f"2..29 broadcast or mapped weights, but got {2**29}"):
        lower(jax.vmap(lambda x, scale: jk.rms_norm(x, scale, implementation="cuda")), x, x)


def test_symbolic_shapes_export_the_reference():
    def model(x):
        normed = jk.log_softmax(jk.layer_norm(x), 0)
        return jk.linear_cross_entropy(normed, jnp.eye(8), x.argmax(-1))

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 8"), np.float32)
    with pytest.warns(jk.FallbackWarning, match="fixed shapes"):
        exported = jax.export.export(jax.jit(model), platforms=("cpu", "cuda"))(shape)
    x = trial.normal(np.random.default_rng(0), SHAPE, np.float32)
    assert_same(exported.call(x), jax.jit(model)(x), np.float32)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.value_and_grad])
def test_linear_loss_warns_once_even_if_only_gradients_are_kept(differentiate, reduction):
    def loss(x):
        return jk.linear_cross_entropy(x, x, np.arange(3), reduction=reduction).sum()

    with jax.enable_x64(), pytest.warns(jk.FallbackWarning, match="float64") as caught:
        lower(differentiate(loss), np.ones((3, 8)))
    assert len(caught) == 1


@pytest.mark.parametrize("axis", [-1, -2])
def test_mask_that_alternates_too_often_falls_back(axis):
    def calls(leading):
        x = jax.ShapeDtypeStruct((2,) * (len(leading) - axis), BF16)
        where = np.ones(leading + (2,) * -axis, bool)
        return custom_calls(lower(lambda x: jk.softmax(x, axis, where), x))

    assert len(calls((2, 1) * 4)) == 1
    with pytest.warns(jk.FallbackWarning, match="at most 4 runs.*mask has the shape"):
        assert calls((2, 1) * 4 + (2,)) == []
