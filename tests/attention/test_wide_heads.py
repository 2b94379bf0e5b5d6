"""Heads wider than 256, most of whose kernels take the scores a strip at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_draws import draw
from attention_options import EVERY_OPTION, with_options
from attention_trial import both_passes, check, inputs, run
from lowering import lower, parse
from random_seeds import each_seed
from rounding import assert_same

gpu = pytest.mark.gpu
on_both_paths = pytest.mark.usefixtures("kernel_path")


@gpu
@on_both_paths
@pytest.mark.parametrize(
    ("T", "S", "D", "E"),
    [
        (1, 1, 512, 512),
        (127, 129, 257, 257),
        (128, 256, 384, 384),
        (129, 1100, 512, 8),
        (300, 127, 8, 512),
        (1, 2100, 504, 328),
    ],
)
def test_sizes(implementation, T, S, D, E):
    dtype = jnp.float16 if D % 16 else jnp.bfloat16
    check(inputs(T, S, 2, 1, D, E, dtype=dtype), implementation, is_causal=T >= S)


@gpu
@pytest.mark.parametrize("precision", [None, "highest"])
def test_all_options_in_float32(implementation, precision):
    arrays, options = with_options(inputs(150, 270, 4, 2, 512, 264, dtype=np.float32), EVERY_OPTION)
    check(arrays, implementation, precision=precision, **options)


@gpu
@on_both_paths
@pytest.mark.parametrize("window", [None, (100, 0)], ids=["causal", "window"])
def test_several_strips_of_one_group(implementation, window):
    # So many keys leave each of three strips one tile of queries. No query sees the later ones.
    arrays = inputs(260, 8200, H=17, K=1, D=264, E=8, batch=(1,))
    options = {"is_causal": True, "local_window_size": window}
    seen = {name: x[:, :260] for name, x in arrays.items()}
    expected = check(seen, implementation, **options)
    for name, result in run(arrays, implementation=implementation, **options).items():
        assert_same(result[:, :260], expected[name], jnp.bfloat16)
        assert not result[:, 260:].any()


@gpu
@on_both_paths
def test_several_strips_of_whole_groups(implementation):
    few, copies = inputs(3, H=6, K=3, D=264, E=16, batch=(7,)), np.arange(400) % 7
    expected = {name: x[copies] for name, x in check(few, implementation).items()}
    many = {name: x[copies] for name, x in few.items()}
    assert_same(run(many, implementation=implementation), expected, jnp.bfloat16)


@gpu
@on_both_paths
def test_more_ragged_tiles_than_multiprocessors(implementation):
    # A persistent block then meets long, short and empty tiles in turn, with NaN past each.
    few, copies = inputs(200, 300, H=2, K=1, D=320, E=448, batch=(5,)), np.arange(100) % 5
    query_lengths, key_lengths = np.array([[70, 128, 0, 199, 200], [129, 3, 99, 0, 300]], np.int32)
    past_queries = np.arange(200) >= query_lengths[:, None]
    past_keys = np.arange(300) >= key_lengths[:, None]
    few["query"][past_queries] = few["out_grad"][past_queries] = np.nan
    few["key"][past_keys] = few["value"][past_keys] = np.nan
    few |= {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
    expected = {name: x[copies] for name, x in check(few, implementation).items()}
    many = {name: x[copies] for name, x in few.items()}
    assert_same(run(many, implementation=implementation), expected, jnp.bfloat16)


@on_both_paths
@each_seed(12, without_gpu=1)
def test_random_call(implementation, seed):
    dtype = (jnp.bfloat16, jnp.float16)[seed % 2]
    arrays, options = draw(np.random.default_rng([512, seed]), dtype, narrowest=257, widest=512)
    check(arrays, implementation, **options)


@pytest.mark.host
@pytest.mark.parametrize("name", ["jaxkern_attention_forward", "jaxkern_attention_backward"])
def test_the_workspace_grows_linearly(extension, name):
    def workspace(tokens):
        heads = {"query": 16, "key": 2, "value": 2, "out_grad": 16}
        arrays = {
            x: jax.ShapeDtypeStruct((1, tokens, count, 512), jnp.bfloat16)
            for x, count in heads.items()
        }
        return int(parse(lower(both_passes, arrays), name)[2]["workspace"].removesuffix("xui8"))

    assert workspace(2**17) <= 8 * workspace(2**14)
    assert workspace(2**17) <= 4 * 2**17 * 16 * 512 * 2  # Four times the queries.
