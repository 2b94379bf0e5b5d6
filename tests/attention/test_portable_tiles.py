"""The tiles that the portable kernels choose where shared memory is smaller than Hopper's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_draws import draw
from attention_options import EVERY_OPTION, with_options
from attention_trial import check, inputs, run
from kernel_paths import OTHER_GPUS, on_path
from random_seeds import each_seed

pytestmark = pytest.mark.gpu


@pytest.fixture
def other_gpu(request):
    with on_path(request.param):
        yield


# Last, so that a test's cases on both are neighbours and can share their expected results.
on_other_gpus = pytest.mark.parametrize("other_gpu", OTHER_GPUS, indirect=True)


@on_other_gpus
@pytest.mark.parametrize("D", [64, 128, 256])
def test_all_options_together(implementation, other_gpu, D):
    arrays, options = with_options(inputs(333, 401, 4, 2, D, dtype=jnp.float16), EVERY_OPTION)
    check(arrays, implementation, **options | {"reproducible": False})


@on_other_gpus
@pytest.mark.parametrize("scale", [0.1, -0.1, 4.0])
@pytest.mark.parametrize(("D", "E"), [(64, 64), (128, 128), (128, 40)])
def test_plain_kernels_within_a_band_and_on_its_edges(implementation, other_gpu, D, E, scale):
    arrays = inputs(420, 401, 4, 2, D, E, dtype=jnp.float16)
    check(arrays, implementation, local_window_size=(200, 30), scale=scale)


@on_other_gpus
@pytest.mark.parametrize(("T", "S", "D"), [(17, 3001, 128), (1000, 50, 56), (1000, 50, 104)])
def test_splits_of_either_side(implementation, other_gpu, T, S, D):
    check(inputs(T, S, 4, 1, D, batch=(1,)), implementation, is_causal=T > S)


@on_other_gpus
@pytest.mark.parametrize("D", [64, 128])
def test_lists_of_blocks_fit_the_workspace_beside_few_keys(implementation, other_gpu, D):
    mask = np.random.default_rng(0).random((2, 2, 1100, 20)) < 0.5
    check(inputs(1100, 20, D=D) | {"mask": mask}, implementation)


@on_other_gpus
@each_seed(8)
def test_random_call(implementation, other_gpu, seed):
    dtype = (jnp.bfloat16, jnp.float16)[seed % 2]
    arrays, options = draw(np.random.default_rng([99, seed]), dtype, widest=128)
    check(arrays, implementation, **options | {"reproducible": False})


@pytest.mark.parametrize("cap", ["48", "much"])
def test_a_cap_that_no_gpu_has_is_refused(implementation, monkeypatch, cap):
    monkeypatch.setenv("JAXKERN_PORTABLE", "1")
    monkeypatch.setenv("JAXKERN_SHARED_KB", cap)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"at least 99, .* not {cap}"):
        run(inputs(), implementation=implementation)
