"""`cross_entropy` and `linear_cross_entropy`: every option, odd labels, chunks and memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from rounding import assert_same
from row_trial import FLOATS, check, cross_entropy, linear_cross_entropy, run, run_on_cpu

BF16, F16, F32, F64 = FLOATS
OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.03, "softcap": 3.0}
every_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])
def test_each_option_alone_and_all_together(implementation, dtype):
    options = [{}, *({x: y} for x, y in OPTIONS.items()), {"label_smoothing": 1}, OPTIONS]
    check([cross_entropy((5, 14, 203), dtype, **x) for x in options], implementation)


def test_one_row_and_no_rows(implementation):
    check([cross_entropy(x, F32, **OPTIONS) for x in ((9,), (0, 9), (2, 0, 9))], implementation)


def test_no_classes(implementation):
    logits, labels = np.zeros((2, 0), F32), np.array([0, -100])
    loss = jk.cross_entropy(logits, labels, label_smoothing=0.1, implementation=implementation)
    np.testing.assert_array_equal(loss, [np.nan, 0])


@pytest.mark.host
def test_float64_through_the_reference():
    linear = linear_cross_entropy((9, 5), 7, F64, **OPTIONS)
    check([cross_entropy((70, 9), F64, **OPTIONS), linear], None)


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_bad_labels_and_dirty_ignored_rows(implementation, options):
    cases = [cross_entropy((8, x), BF16, **options) for x in (10, 5001, 70_000, 600_000)]
    for case in cases:
        logits, labels = case.arrays["logits"], case.arrays["labels"]
        labels[:6] = -1, logits.shape[1], -100, -100, 2**31 - 1, -(2**31)
        logits[2], logits[3, ::2], case.arrays["out_grad"][3] = np.nan, np.inf, np.nan
    cases = cases if implementation else cases[:1]
    for results in check(cases, implementation) + run_on_cpu(cases[:1], "xla"):
        for result in results.values():
            assert np.isnan(result[[0, 1, 4, 5]]).all()
            assert not result[2:4].any()
            assert np.isfinite(result[6:]).all()


def test_masked_classes_and_huge_logits(implementation):
    cases = [cross_entropy((4, classes), F32, z_loss=0.01) for classes in (50, 70_000)]
    for case in cases:
        case.arrays["labels"][:] = 1
        case.arrays["logits"][0, 2:], case.arrays["logits"][1, ::2] = -np.inf, -np.inf
    flat = cross_entropy((2, 4099), F32).given(logits=np.full((2, 4099), -3e38, F32))
    check(cases, implementation)
    assert_same(run([flat], implementation)[0]["out"], np.full(2, np.log(4099), F32), F32)


@pytest.mark.parametrize(
    ("dtype", "labels", "ignore_index", "expected"),
    [
        (np.uint8, [156, 1, 255], -100, "ok ok bad"),
        (np.uint8, [156, 1, 255], 255, "ok ok ignored"),
        (np.int8, [-100, 1, -1], 156, "bad ok bad"),
        (np.int32, [0, -1, 5], 2**32, "ok bad ok"),
        (np.uint32, [2**32 - 100, 1, 2**31], -100, "bad ok bad"),
        (np.uint32, [2**32 - 1, 1, 2**31], 2**32 - 1, "ignored ok bad"),
        (np.int64, [2**32 + 1, 2**32 - 100, -100, -1, 7], -100, "bad bad ignored bad ok"),
        (np.int64, [2**31 - 1, 2**31, 7], 2**31 - 1, "ignored bad ok"),
        (np.uint64, [2**64 - 100, 7], -100, "bad ok"),
    ],
)
def test_labels_of_any_integer_dtype(implementation, dtype, labels, ignore_index, expected):
    labels, logits = np.array(labels, dtype), np.zeros((len(labels), 200), F32)
    values = {"ok": np.log(200), "bad": np.nan, "ignored": 0}

    def loss(labels):
        options = {"ignore_index": ignore_index, "implementation": implementation}
        return jk.cross_entropy(logits, labels, **options)

    as_numpy = jax.jit(lambda: loss(labels))()
    with jax.enable_x64():
        traced = jax.jit(loss)(labels)
    for result in (as_numpy, traced):
        np.testing.assert_allclose(result, [values[x] for x in expected.split()], rtol=1e-6)


@every_reduction
def test_linear_with_every_option(implementation, reduction):
    options = {"reduction": reduction, "chunk_size": 32}
    cases = [
        linear_cross_entropy((3, 30, 24), 203, dtype, extras=True, **options, **OPTIONS)
        for dtype in (BF16, F32)
    ]
    cases.append(linear_cross_entropy((64, 16), 96, F16, **options))
    check(cases, implementation)


def test_linear_shapes_and_mixed_dtypes(implementation):
    cases = [
        linear_cross_entropy((16,), 9, F32),
        linear_cross_entropy((0, 16), 9, F32, extras=True),
        linear_cross_entropy((5, 0), 9, F32, extras=True),
        linear_cross_entropy((70, 16), 9, BF16, F32, chunk_size=1),
        linear_cross_entropy((70, 16), 9, F32, F16, chunk_size=69, reduction="none"),
        linear_cross_entropy((2051, 16), 40, BF16),
    ]
    check(cases, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [5001, 50_257, 600_000])
def test_gradient_written_over_wide_logits(implementation, monkeypatch, classes):
    case = linear_cross_entropy((6_000_000 // classes, 8), classes, BF16, z_loss=0.01)
    check([case], implementation)
    monkeypatch.setenv("JAXKERN_PORTABLE", "1")
    check([case], implementation)


@every_reduction
def test_everything_ignored(implementation, reduction):
    case = linear_cross_entropy((6, 8), 5, F16, extras=True, reduction=reduction)
    dirty = {"x": np.full((6, 8), np.nan, F16), "token_weights": np.full(6, np.nan, F32)}
    cases = [case.given(**dirty), cross_entropy((6, 5), BF16)]
    for results in run([x.given(labels=np.full(6, -100)) for x in cases], implementation):
        assert not any(x.any() for x in results.values())


def test_bad_label_spoils_only_its_own_token(implementation):
    case = linear_cross_entropy((6, 8), 5, F16, reduction="none")
    case.arrays["labels"][1] = 5
    (results,) = run([case], implementation)
    for name in ("out", "x_grad"):
        assert np.isnan(results[name][1]).all()
        assert np.isfinite(np.delete(results[name], 1, 0)).all()


def test_cotangent_is_not_taken_for_a_scalar(implementation):
    def loss(weight):
        x, labels = np.ones((4, 16), F32), np.array([-100, 1, 2, 3])
        options = {"reduction": "none", "implementation": implementation}
        return (
            jk.linear_cross_entropy(x, weight, labels, **options) * np.array([1, 0, 2, 3])
        ).sum()

    with jax.default_matmul_precision("highest"):
        grad = jax.jit(jax.grad(loss))(np.zeros((4, 16), F32))
    assert_same(grad, np.tile(np.array([[1.25], [1.25], [-0.75], [-1.75]], F32), 16), F32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_do_not_underflow(implementation, reduction):
    # Each logit's gradient is near 1e-8, which float16 rounds to zero.
    tokens, classes = 128, 4096
    weights = np.where(np.arange(tokens) == 2, 1e9, 2.0**-15).astype(F32)
    case = linear_cross_entropy((tokens, 8), classes, F16, extras=True, reduction=reduction)
    case = case.given(token_weights=weights, bias=np.zeros(classes, F32))
    if reduction == "mean":
        # One heavy token dilutes the rest, and a loss scale comes only afterwards.
        case.arrays["token_weights"][1] = 1
        case = case.given(out_grad=np.array(2.0**12, F32))
    (results,) = check([case], implementation)
    never_labels = np.setdiff1d(np.arange(classes), case.arrays["labels"])
    exact = case.exact()["bias_grad"].value[never_labels]
    np.testing.assert_allclose(results["bias_grad"][never_labels], exact, rtol=16 * 2.0**-10)


def llama_loss(implementation, **options):
    shapes = [((16_384, 2048), BF16), ((128_256, 2048), BF16), ((16_384,), jnp.int32)]

    def loss(x, weight, labels):
        return jk.linear_cross_entropy(
            x, weight, labels, implementation=implementation, **options
        ).sum()

    return loss, [jax.ShapeDtypeStruct(*x) for x in shapes]


@pytest.mark.gpu
def test_holds_a_third_of_what_the_logits_would_take(implementation):
    loss, shapes = llama_loss(implementation)
    logits = 16_384 * 128_256 * 2
    # Plain JAX holds the logits, and with gradients their cotangent too.
    for function, plain in ((loss, logits), (jax.value_and_grad(loss, (0, 1)), 2 * logits)):
        # The suite turns off autotuning, which is what would pick cuBLAS for products this large.
        compiled = jax.jit(function).lower(*shapes).compile({"xla_gpu_enable_triton_gemm": False})
        assert compiled.memory_analysis().temp_size_in_bytes <= plain / 3


@pytest.mark.host
@pytest.mark.parametrize(
    ("reduction", "differentiated", "products"),
    [("mean", (), 1), ("mean", (0, 1), 3), ("sum", (0,), 2), ("none", (0, 1), 4)],
)
def test_products_per_chunk(reduction, differentiated, products):
    loss, shapes = llama_loss(None, reduction=reduction)
    function = jax.value_and_grad(loss, differentiated) if differentiated else loss
    # Each appears once in the loop and once for the last chunk.
    assert jax.jit(function).lower(*shapes).compile().as_text().count(" dot(") == 2 * products


@pytest.mark.host
@pytest.mark.parametrize("head", [jk.linear_cross_entropy, jk.linear_log_probs])
def test_too_many_tokens(head):
    x = jax.ShapeDtypeStruct((2**16, 2**15, 2), F32)
    labels = jax.ShapeDtypeStruct(x.shape[:2], np.int32)
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 tokens, but got 2147483648"):
        jax.jit(head).lower(x, np.ones((8, 2), F32), labels)
