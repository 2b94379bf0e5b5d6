"""Latent caches (MLA), whose values are the first features of their keys."""

import numpy as np
import pytest

from cache_stand_in import through_adapter
from cache_trial import DTYPES, assert_same_bits, check_decode, decode, problem
from kernel_paths import for_kernels

BF16, F16, F32 = DTYPES
DEEPSEEK = {"K": 1, "D": 576, "value_size": 512, "scale": 192**-0.5}


@pytest.mark.parametrize(
    ("dtype", "H", "T", "fp8"),
    [
        (BF16, 16, 1, False),
        (BF16, 5, 2, True),
        *for_kernels(
            (F16, 128, 1, False), (BF16, 40, 2, True), (F32, 16, 2, False), (F32, 4, 1, True)
        ),
    ],
)
def test_deepseek_sizes(implementation, kernel_path, dtype, H, T, fp8):
    options = {"key_scale": np.float32(0.7)} if fp8 else {}
    sizes = {"H": H, "T": T, "dtype": dtype, "page_size": 16}
    check_decode(implementation, [2, 17, 300], fp8=fp8, **sizes, **DEEPSEEK, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_many_heads_over_unequal_sequences(implementation, batch_invariant):
    lengths = [1, 0, 65, 1200, *range(60, 200, 20)]
    options = {"local_window_size": (1000, 0), "batch_invariant": batch_invariant}
    check_decode(implementation, lengths, H=24, page_size=5, **DEEPSEEK, **options)


def test_a_bad_page_spoils_its_sequence_alone(implementation, kernel_path):
    arguments, _ = problem([100, 100], H=32, page_size=16, **DEEPSEEK)
    clean, _ = decode(implementation, **arguments)
    arguments["page_table"][0, 6] = -1
    out, _ = decode(implementation, **arguments)
    assert np.isnan(out[0].astype(F32)).all()
    assert_same_bits(out[1], clean[1])


@pytest.mark.parametrize(
    ("D", "E"), [(20, 16), (320, 256), *for_kernels((160, 128), (576, 576), (301, 7))]
)
def test_other_sizes(implementation, D, E):
    options = {"sinks": np.ones(4, F32), "softcap": 2.0, "starts": [0, 9]}
    check_decode(implementation, [7, 70], T=2, D=D, value_size=E, scale=0.1, **options)


@pytest.mark.parametrize(
    "sizes", [DEEPSEEK, {"D": 48, "value_size": 32, "scale": 0.1}], ids=["wide", "narrow"]
)
def test_packed(implementation, kernel_path, sizes):
    def run(_, **arguments):
        return through_adapter(implementation, **arguments)

    check_decode("cuda", [40, 30, 3], run, 2, T=20, new_lengths=[1, 20, 0], page_size=8, **sizes)
