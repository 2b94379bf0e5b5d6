"""`linear_cross_entropy` under `vmap`: entries that share a weight share its gradient's memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._ops.gemm import rivals_xla
from lowering import custom_calls, lower
from rounding import assert_same
from row_trial import normal

F32 = np.float32


def mapped_loss(axes, implementation, **options):
    """A sum of losses with different factors. `axes` has each `vmap`'s, the innermost first."""

    def loss(x, weight, bias, labels):
        settings = {"precision": "highest", "implementation": implementation} | options
        return jk.linear_cross_entropy(x, weight, labels, bias=bias, **settings)

    for x_axis, weight_axis, bias_axis in axes:
        loss = jax.vmap(loss, (x_axis, weight_axis, bias_axis, x_axis))
    return lambda *arrays: jnp.sin(loss(*arrays)).sum()


def arguments(axes, dtype=F32):
    rng, shapes = np.random.default_rng(0), [(5, 8), (7, 8), (7,)]
    for size, own in enumerate(axes, start=2):
        shapes = [x if axis is None else (size, *x) for x, axis in zip(shapes, own, strict=True)]
    return *(normal(rng, x, dtype, 0.5) for x in shapes), rng.integers(0, 7, shapes[0][:-1])


EXAMPLES, MODELS, BIASES, WEIGHTS = (0, None, None), (None, 0, 0), (0, None, 0), (0, 0, None)


@pytest.mark.parametrize(
    ("axes", "reduction", "dtype"),
    [
        ([EXAMPLES, EXAMPLES], "mean", F32),
        ([MODELS, EXAMPLES], "sum", F32),
        ([EXAMPLES, MODELS], "none", F32),
        ([BIASES, EXAMPLES], "mean", np.float16),
        ([WEIGHTS], "mean", F32),
    ],
)
def test_any_arguments_may_be_shared(implementation, axes, reduction, dtype):
    actual, expected = (
        jax.jit(
            jax.value_and_grad(mapped_loss(axes, x, reduction=reduction, chunk_size=4), (0, 1, 2))
        )(*arguments(axes, dtype))
        for x in (implementation, "xla")
    )
    assert_same(actual, expected, dtype)


def test_forward_mode_and_its_gradient(implementation):
    x, weight, bias, labels = arguments([EXAMPLES])

    def derivatives(implementation):
        loss = mapped_loss([EXAMPLES], implementation)
        forward = jax.jacfwd(lambda x, bias: loss(x, weight, bias, labels), 1)
        return forward(x, bias), jax.grad(lambda x: jnp.square(forward(x, bias)).sum())(x)

    actual, expected = (jax.jit(derivatives, static_argnums=0)(x) for x in (implementation, "xla"))
    assert_same(actual, expected, F32)


@pytest.mark.parametrize("axes", [EXAMPLES, (0, 0, 0)], ids=["shared", "own"])
def test_an_example_of_padding_is_dropped_afterwards(implementation, axes):
    x, weight, bias, labels = arguments([axes])
    x[0, 0], labels[0] = np.nan, -1

    def each(x, weight, bias, labels):
        return jk.linear_cross_entropy(x, weight, labels, bias=bias, implementation=implementation)

    def second(*arrays):
        return each(
            *(y if axis is None else y[1] for y, axis in zip(arrays, (*axes, 0), strict=True))
        )

    def masked(*arrays):
        return jnp.where(np.array([False, True]), jax.vmap(each, (*axes, 0))(*arrays), 0).sum()

    with jax.default_matmul_precision("highest"):
        actual, expected = (
            jax.jit(jax.grad(f, (0, 1, 2)))(x, weight, bias, labels) for f in (masked, second)
        )
    assert_same(actual, expected, F32)


@pytest.mark.parametrize(
    ("examples", "tokens", "reduction"), [(32, 512, "mean"), (16_384, 1, "none")]
)
def test_a_loss_for_each_example_takes_the_memory_of_one_call(
    implementation, examples, tokens, reduction
):
    shapes = [((examples, tokens, 2048), jnp.bfloat16), ((128_256, 2048), jnp.bfloat16)]
    shapes = [jax.ShapeDtypeStruct(*x) for x in (*shapes, ((examples, tokens), jnp.int32))]

    def loss(*arrays):
        return jk.linear_cross_entropy(*arrays, reduction=reduction, implementation=implementation)

    def memory(loss):
        program = jax.jit(jax.value_and_grad(lambda *arrays: loss(*arrays).mean(), (0, 1)))
        # The suite turns off autotuning, which is what would pick cuBLAS for products this large.
        compiled = program.lower(*shapes).compile({"xla_gpu_enable_triton_gemm": False})
        return compiled.memory_analysis().temp_size_in_bytes

    # Only Hopper's GEMM spares the logits their float32.
    is_fused = implementation == "cuda" and rivals_xla(jnp.dtype(jnp.bfloat16))
    logits_of_a_chunk = 2048 * 128_256 * (2 if is_fused else 4)
    assert memory(jax.vmap(loss, (0, None, 0))) <= memory(loss) + logits_of_a_chunk


@pytest.mark.host
@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(
    ("axes", "differentiated", "passes"), [(EXAMPLES, 1, 2), (EXAMPLES, 0, 1), (MODELS, 1, 1)]
)
def test_logits_are_found_twice_only_for_a_shared_gradient(axes, differentiated, passes):
    loss = jax.value_and_grad(mapped_loss([axes], "cuda"), differentiated)
    assert len(custom_calls(lower(loss, *arguments([axes])))) == passes
