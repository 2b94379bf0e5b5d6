"""`new_mask`: which new tokens each new token sees."""

import numpy as np
import pytest

from cache_trial import assert_same_bits, check_decode, decode, problem


def trees(batch, tokens):
    """Each token sees itself and its ancestors."""
    rng, mask = np.random.default_rng(0), np.tile(np.eye(tokens, dtype=bool), (batch, 1, 1))
    for b, token in np.ndindex(batch, tokens - 1):
        mask[b, token + 1] |= mask[b, rng.integers(token + 1)]
    return mask


@pytest.mark.parametrize(("T", "H"), [(5, 4), (33, 2), (64, 24)])
def test_trees(implementation, T, H):
    check_decode(implementation, [T, 150], T=T, H=H, D=16, page_size=16, new_mask=trees(2, T))


def test_any_mask_beside_the_options_that_go_by_slot(implementation):
    options = {"local_window_size": (6, 0), "alibi_slopes": np.float32([0.5, 0.1, 0.01, 0])}
    options |= {"new_mask": np.random.default_rng(0).random((3, 9, 9)) < 0.5}
    check_decode(implementation, [9, 40, 75], T=9, new_lengths=[9, 4, 9], **options)


def test_a_chain_is_causal(implementation):
    arguments, _ = problem([9, 40], T=9)
    chain = decode(implementation, **arguments, new_mask=np.tri(9, dtype=bool))
    assert_same_bits(chain[0], decode(implementation, **arguments)[0])
