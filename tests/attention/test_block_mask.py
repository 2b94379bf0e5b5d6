"""`block_mask` against the same rule on NumPy's dense indices, and attention under its result."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from attention_options import EVERY_OPTION, with_options
from attention_trial import both_passes, inputs, run
from jaxkern._ops.attention import mask_rule
from kernel_paths import for_kernels
from lowering import lower, parse
from meshes import auto_or_explicit, collectives, make_mesh, place
from random_seeds import each_seed
from rounding import assert_same

host = pytest.mark.host


def causal(b, h, i, j):
    return j <= i


def prefix_rule(lengths):
    return lambda b, h, i, j: (j < lengths[b]) | (j <= i)


def dense(rule, T, S, batch=None, heads=None):
    shape = (1 if batch is None else batch, 1 if heads is None else heads, T, S)
    return np.broadcast_to(rule(*np.indices(shape, sparse=True)), shape)


def random_rule(rng, T, S):
    """A function of the array module, which joins three of the usual shapes of mask."""
    documents = np.sort(rng.integers(0, 4, (3, max(T, S))))
    tiles, noise = rng.random((3, 9, 9)) < 0.5, rng.random((T, S)) < 0.5
    reach, size = int(rng.integers(0, 300)), int(rng.choice([64, 128, 200]))
    terms, joins = rng.permutation(6)[:3], rng.random(2) < 0.5

    def rule(xp, b, h, i, j):
        ids = xp.asarray(documents)
        shapes = (
            j <= i + reach * b,
            abs(i - j) < reach * (h + 1),
            ids[b, i] == ids[b, j],
            xp.asarray(tiles)[h, i // size, j // size],
            xp.asarray(noise)[i, j] & (i < reach),
            j < reach,
        )
        visible, *others = (shapes[x] for x in terms)
        for other, is_union in zip(others, joins, strict=True):
            visible = visible | other if is_union else visible & other
        return visible

    return rule


def assert_holds(mask, expected):
    """Reads the table and the bits as the docstring lays them out. Gives the partial count."""
    blocks, bits, partial = np.asarray(mask.blocks), np.asarray(mask.bits), []
    for *matrix, row, column in np.ndindex(blocks.shape):
        own = expected[*matrix, 128 * row : 128 * (row + 1), 128 * column : 128 * (column + 1)]
        entry = blocks[*matrix, row, column]
        if own.all() or not own.any():
            assert entry == (-2 if own.all() else -1)
        else:
            i, j = np.indices(own.shape)
            assert ((bits[entry, i // 16, j // 16, i % 16] >> j % 16 & 1) == own).all()
            partial.append(entry)
    assert partial == list(range(len(partial)))
    np.testing.assert_array_equal(jax.jit(jk.BlockMask.to_dense)(mask), expected, strict=True)
    return len(partial)


@host
@each_seed(6, without_gpu=6)
def test_random_rules(seed, monkeypatch):
    monkeypatch.setattr(mask_rule, "_STRIP", 5)
    rng = np.random.default_rng(seed)
    T, S = map(int, rng.choice([1, 127, 256, 257, 400, 513], 2))
    sizes = {"batch": [None, 2, 3][seed % 3], "heads": [None, 3][seed // 2 % 2]}
    rule = random_rule(rng, T, S)
    build = functools.partial(jk.block_mask, functools.partial(rule, jnp), T, S, **sizes)
    mask = jax.jit(build)() if seed % 2 else build()
    partial = assert_holds(mask, dense(functools.partial(rule, np), T, S, **sizes))
    assert len(mask.bits) == (mask.blocks.size if seed % 2 else partial)


@host
@pytest.mark.parametrize(("T", "S", "batch"), [(130, 3, None), (0, 5, None), (5, 0, 2), (5, 5, 0)])
def test_no_partial_block(T, S, batch):
    mask = jk.block_mask(lambda *_: True, T, S, batch=batch)
    assert assert_holds(mask, dense(lambda *_: True, T, S, batch)) == len(mask.bits) == 0


def test_a_partial_last_block(implementation):
    @jax.jit
    def mean_index():
        mask = jk.block_mask(lambda b, h, i, j: (j < 100) | (j <= i), 1025, 1025)
        zeros = jnp.zeros((1025, 1, 8))
        value = zeros + jnp.arange(1025.0)[:, None, None]
        options = {"precision": "highest", "implementation": implementation}
        return jk.dot_product_attention(zeros, zeros, value, mask=mask, **options)[:, 0, 0]

    np.testing.assert_allclose(mean_index(), np.maximum(np.arange(1025), 99) / 2, rtol=1e-6)


@pytest.mark.parametrize("batch", [1, 2])
def test_gives_the_bits_of_the_dense_mask_beside_every_option(implementation, batch):
    # A mask for each entry gives each its own sinks, whose gradients XLA sums in another order.
    names = [x for x in EVERY_OPTION if x != "sinks" or batch == 1]
    arrays, static = with_options(inputs(130, 150, H=4, K=2, D=16), names)

    def rule(b, h, i, j):
        return (j < 128 * b) | ((i + j * h) % 3 > 0)

    def under(mask):
        # Compiled whole, the reference sums in an order that follows XLA's fusions and the CPU.
        with jax.disable_jit(implementation is None):
            options = static | {"implementation": implementation or "xla"}
            return both_passes(arrays | {"mask": mask}, **options)

    masks = jk.block_mask(rule, 130, 150, batch=batch, heads=4), dense(rule, 130, 150, batch, 4)
    jax.tree.map(np.testing.assert_array_equal, *map(under, masks))


def test_sinks_beside_a_mask_for_each_entry(implementation):
    arrays = inputs(40, D=8, dtype=np.float32) | {"sinks": np.float32([3, -1])}
    rule = prefix_rule(jnp.array([30, 4]))
    masks = jk.block_mask(rule, 40, 40, batch=2), dense(rule, 40, 40, 2)
    results = (run(arrays | {"mask": x}, implementation=implementation) for x in masks)
    assert_same(*results, np.float32)


@pytest.mark.gpu
@each_seed(16)
def test_kernels_give_the_bits_of_the_dense_mask(seed, implementation, kernel_path):
    rng = np.random.default_rng(seed)
    T, S = map(int, rng.choice([1, 127, 256, 257, 400, 513], 2))
    sizes = {"batch": [None, 3][seed % 2], "heads": [None, 3][seed // 2 % 2]}
    rule = random_rule(rng, T, S)
    mask = jk.block_mask(functools.partial(rule, jnp), T, S, **sizes)
    D, dtype = [(64, jnp.bfloat16), (128, jnp.float16), (256, jnp.bfloat16), (32, np.float32)][
        seed // 4
    ]
    arrays = inputs(T, S, H=3, K=1, D=D, batch=(3,), dtype=dtype)
    actual, expected = (
        run(arrays | {"mask": x}, reproducible=True, implementation=implementation)
        for x in (mask, mask.to_dense())
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert_same(run(arrays | {"mask": mask}, implementation=implementation), expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "D", "sinks"),
    [
        (np.float32, 8, {}),
        (jnp.bfloat16, 8, {"sinks": np.float32([2])}),
        *for_kernels((jnp.bfloat16, 128, {}), (jnp.float16, 512, {})),
    ],
)
def test_out_of_room_gives_nan(implementation, kernel_path, dtype, D, sinks):
    arrays = inputs(256, H=1, D=D, batch=(), dtype=dtype) | sinks

    @jax.jit
    def attend(reach):
        rule = lambda b, h, i, j: (j <= i + reach) & (i != 5)  # noqa: E731
        mask = jk.block_mask(rule, 256, 256, max_partial_blocks=2)
        return both_passes(arrays, mask=mask, implementation=implementation)

    with_room = attend(0)
    with_room["residual"] = np.delete(with_room["residual"], 5, 0)  # That query sees no key.
    assert all(np.isfinite(x).all() for x in with_room.values())
    for name, result in attend(1).items():
        assert np.isnan(result).any() if name.endswith("_grad") else np.isnan(result).all()


def test_out_of_room_gives_nan_under_split_kv(implementation, kernel_path):
    arrays = inputs(2, 2048, H=1, D=64, batch=())

    @jax.jit
    def attend(last):
        # The second query's block finds no room, which leaves it no key.
        rule = lambda b, h, i, j: j == i * last  # noqa: E731
        mask = jk.block_mask(rule, 2, 2048, max_partial_blocks=1)
        return both_passes(arrays, mask=mask, implementation=implementation)["out"]

    assert np.isnan(attend(2000)).all()


@host
def test_any_slice_of_a_mask_that_is_out_of_room_gives_nan():
    """As a device's shard is. These have fewer blocks than the whole has room for."""
    mask = jax.jit(lambda: jk.block_mask(causal, 256, 256, batch=4, max_partial_blocks=4))()
    x = inputs(256, H=1, D=8, batch=(1,), dtype=np.float32)["query"]
    for blocks in mask.blocks[:1], mask.blocks[3:]:
        part = dataclasses.replace(mask, blocks=blocks)
        assert np.isnan(jk.dot_product_attention(x, x, x, mask=part)).all()


@host
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_an_index_past_the_bits_spoils_its_own_entry_and_head(is_interleaved):
    mask = jk.block_mask(causal, 5, 5, batch=2, heads=3)
    mask = dataclasses.replace(mask, blocks=mask.blocks.at[1, 2].set(len(mask.bits)))
    qkv = np.ones((5, 2, 3, 3, 4), np.float32)
    if is_interleaved:
        out = jk.interleaved.self_attention(qkv.reshape(5, 2, -1), heads=3, mask=mask)
        out = out.reshape(5, 2, 3, 4).swapaxes(0, 1)
    else:
        out = jk.dot_product_attention(*qkv.transpose(3, 1, 0, 2, 4), mask=mask)
    expected = np.ones((2, 5, 3, 4))
    expected[1, :, 2] = np.nan
    np.testing.assert_allclose(out, expected, rtol=1e-6)


@host
def test_a_rule_that_indexes_numpy_is_told_the_fix():
    ids = np.arange(8) // 4
    with pytest.raises(TypeError, match=r"rule gets traced indices.*jnp\.asarray"):
        jk.block_mask(lambda b, h, i, j: ids[i] == ids[j], 8, 8)


@host
def test_the_limit_is_for_traced_masks_alone():
    build = functools.partial(jk.block_mask, causal, 256, 256, max_partial_blocks=0)
    assert assert_holds(build(), dense(causal, 256, 256)) == 2
    i, j = np.indices((256, 256)) // 128
    np.testing.assert_array_equal(jax.jit(lambda: build().to_dense())()[0, 0], j < i)


@host
def test_128k_tokens_take_no_quadratic_memory():
    def build(lengths):
        return jk.block_mask(prefix_rule(lengths), 2**17, 2**17, max_partial_blocks=2048)

    memory = jax.jit(build).lower(np.int32([4096])).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**28
    assert memory.output_size_in_bytes < 2**23 + 1024


def attend_with_prefix(x, lengths):
    mask = jk.block_mask(prefix_rule(lengths), x.shape[1], x.shape[1], batch=len(x))
    return jk.dot_product_attention(x, x, x, mask=mask)


@functools.cache
def prefix_case():
    x, lengths = inputs(130, D=8, dtype=np.float32)["query"], np.int32([129, 40])
    # The first caller may be on a GPU, whose default is TF32.
    attend = jax.jit(lambda mask: jk.dot_product_attention(x, x, x, mask=mask, precision="highest"))
    return x, lengths, np.asarray(attend(dense(prefix_rule(lengths), 130, 130, 2)))


def test_built_under_vmap_and_read_under_scan(implementation):
    x, lengths, _ = prefix_case()
    attend_with = functools.partial(
        jk.dot_product_attention, precision="highest", implementation=implementation
    )

    def attend(x, mask):
        return attend_with(x, x, x, mask=mask)

    @jax.jit
    def each_way(lengths):
        masks = jax.vmap(lambda n: jk.block_mask(prefix_rule(n), 130, 130))(lengths[:, None])
        scanned = jax.lax.map(lambda xs: attend(*xs), (x, masks))
        return jax.vmap(attend)(x, masks), scanned, attend(x[:, None], masks)[:, 0]

    expected = attend(x, dense(prefix_rule(lengths), 130, 130, 2))
    assert_same(each_way(lengths), (expected,) * 3, np.float32)


@host
def test_a_rule_may_read_what_is_differentiated():
    def loss(scores):
        mask = jk.block_mask(lambda b, h, i, j: scores[j] > 0, 1, 4)
        x = scores[:, None, None]
        return jk.dot_product_attention(0 * x[:1], x, x, mask=mask).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(np.float32([1, -1, 2, 0])), [0.5, 0, 0.5, 0])


@host
@auto_or_explicit
def test_split_over_devices(kind):
    x, lengths, expected = prefix_case()
    mesh, spec = make_mesh(kind), P("data", None, "model")
    x, whole, split = place(mesh, [x, lengths, lengths], [spec, P(), P("data")])
    with jax.set_mesh(mesh):
        assert_same(jax.jit(attend_with_prefix)(x, whole), expected, np.float32)
        manual = jax.shard_map(attend_with_prefix, in_specs=(spec, P("data")), out_specs=spec)
        assert_same(jax.jit(manual)(x, split), expected, np.float32)

        mask = jax.jit(lambda n: jk.block_mask(prefix_rule(n), 130, 130, batch=2))(whole)
        mask = dataclasses.replace(mask, blocks=jax.device_put(mask.blocks, P("data")))
        attend = jax.jit(lambda x, mask: jk.dot_product_attention(x, x, x, mask=mask))
        compiled = attend.lower(x, mask).compile()
        assert_same(compiled(x, mask), expected, np.float32)
        assert collectives(compiled.as_text()) == []


@host
def test_exported_with_a_mask_as_argument_and_result():
    x, lengths, expected = prefix_case()

    def through_bytes(function, *arguments):
        exported = jax.export.export(jax.jit(function), platforms=["cpu"])(*arguments)
        return jax.export.deserialize(exported.serialize()).call(*arguments)

    mask = through_bytes(lambda n: jk.block_mask(prefix_rule(n), 130, 130, batch=2), lengths)
    out = through_bytes(lambda mask: jk.dot_product_attention(x, x, x, mask=mask), mask)
    assert_same(out, expected, np.float32)


@host
@pytest.mark.parametrize(("sizes", "shape"), [({}, "1x1"), ({"heads": 4}, "1x4")])
def test_the_kernels_get_a_shared_mask_once(sizes, shape, extension):
    def attend(arrays):
        return both_passes(arrays, mask=jk.block_mask(causal, 40, 50, **sizes))

    text = lower(attend, inputs(40, 50, H=4))
    for name in ("jaxkern_attention_forward", "jaxkern_attention_backward"):
        assert parse(text, name)[1]["mask_blocks"] == f"{shape}x1x1xi32"


@host
def test_no_pass_over_the_output_follows_the_kernel(extension):
    def attend(x, mask):
        return jk.dot_product_attention(x, x, x, mask=mask)

    text = lower(attend, inputs(40, H=4)["query"], jk.block_mask(causal, 40, 40))
    after_the_kernel = text.partition("@jaxkern_attention_forward")[2].splitlines()[1]
    assert after_the_kernel.split()[0] == "return"


@host
def test_attention_over_128k_tokens_takes_no_quadratic_memory(extension):
    T = 2**17
    arrays = dict.fromkeys(inputs(), jax.ShapeDtypeStruct((1, T, 1, 64), jnp.bfloat16))
    mask = jax.eval_shape(lambda: jk.block_mask(causal, T, T, max_partial_blocks=1024))
    text = lower(both_passes, arrays | {"mask": mask})
    assert f"{T}x{T}" not in text
    assert max(map(int, re.findall(r"<(\d+)xui8>", text))) < 2**26


@host
def test_leaves_that_do_not_fit_are_refused():
    mask = jk.block_mask(causal, 200, 200)
    for changes in ({"blocks": mask.blocks[..., :1]}, {"bits": mask.bits.astype(np.int32)}):
        with pytest.raises(ValueError, match=r"must hold int32 blocks \[B, H, 2, 2\]"):
            both_passes(inputs(200), mask=dataclasses.replace(mask, **changes))


@host
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_flax_attention_functions_take_one(api):
    x, lengths, expected = prefix_case()

    def attend(lengths):
        mask = jk.block_mask(prefix_rule(lengths), 130, 130, batch=2)
        return getattr(jk, api).attention_fn(x, x, x, mask=mask)

    assert_same(jax.jit(attend)(lengths), expected, np.float32)


@host
@pytest.mark.parametrize("x64", [False, True])
def test_indices_are_int32_under_strict_promotion(x64):
    def rule(*indices):
        assert {x.dtype for x in indices} == {np.dtype(np.int32)}
        return causal(*indices)

    def attend(x):
        mask = jk.block_mask(rule, 200, 200, max_partial_blocks=2)
        return jk.dot_product_attention(x, x, x, mask=mask), mask.blocks

    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        out, blocks = jax.eval_shape(attend, np.zeros((200, 1, 8), np.float16))
    assert (out.dtype, blocks.dtype) == (np.float16, np.int32)


@host
@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (TypeError, {"rule": lambda b, h, i, j: i - j}, "must give a boolean.*int32"),
        (TypeError, {"rule": lambda *_: None}, "result of rule must be an array.*NoneType"),
        (TypeError, {"rule": np.ones((5, 7), bool)}, "must be a function.*ndarray"),
        (ValueError, {"rule": lambda *_: np.ones(7, bool)}, r"one boolean for each.*\(7,\)"),
        (TypeError, {"query_length": 5.0}, "query_length must be a Python int.*5.0"),
        (ValueError, {"key_length": -1}, "key_length must lie in.*-1"),
        (ValueError, {"max_partial_blocks": -1}, "max_partial_blocks must lie in.*-1"),
        (ValueError, {"batch": 2**20, "heads": 2**11}, r"fewer than 2\*\*31 blocks"),
        (ValueError, {"query_length": 1}, "5 queries and 7 keys.*for 1 and 7"),
        (ValueError, {"key_length": 8}, "5 queries and 7 keys.*for 5 and 8"),
        (ValueError, {"batch": 3}, r"mask must broadcast.*\(3, 1, 5, 7\)"),
        (ValueError, {"heads": 2}, r"mask must broadcast.*\(1, 2, 5, 7\)"),
    ],
)
def test_refused_while_tracing(error, changes, message):
    def attend():
        mask = jk.block_mask(**{"rule": causal, "query_length": 5, "key_length": 7} | changes)
        return both_passes(inputs(5, 7, H=4, K=2), mask=mask)

    with pytest.raises(error, match=message + r".*\. [A-Z].*\."):
        jax.eval_shape(attend)
