"""`moe_mlp` with `fp8=True`. `tests/gemm/test_fp8.py` has its refusals and its warning."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fp8_oracle as oracle
import gemm_trial
from fp8_trial import SWIGLU, assert_rounds_alike, differentiated, exact
from gemm_trial import BF16, F16, F32, error, moe_mlp
from meshes import AUTO, EXPLICIT, make_mesh, place
from quantized_oracle import weight_in

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("form", "dtype", "chosen"),
    [("pair", BF16, None), ("packed", F32, "xla"), ("ungated", F16, None)],
)
def test_both_passes(form, dtype, chosen):
    arrays = gemm_trial.experts(200, 130, 70, 3, 2, dtype, form, bias=True)
    arrays["experts"][::7, 0] = arrays["experts"][3] = -1
    arrays["x"][3] = np.nan
    if form == "ungated":
        arrays["weight_in"] = weight_in("fp8", arrays["weight_in"].shape)
    options = SWIGLU | {"gated": form != "ungated"}
    actual = differentiated(moe_mlp, implementation=chosen, **options)(arrays)
    assert_rounds_alike(actual, exact(oracle.moe_mlp, arrays, actual[0], **options))


def test_each_entry_of_a_vmap_is_a_call_of_its_own():
    entries = [gemm_trial.experts(6, 16, 8, 3, 2, F32, seed=seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *entries)
    out = jax.jit(jax.vmap(lambda x: moe_mlp(**x, **SWIGLU, fp8=True)))(stacked)
    assert error(out, [exact(oracle.moe_mlp, x, out[0], **SWIGLU)[0] for x in entries]) < 1e-5


@pytest.mark.parametrize(("kind", "chosen"), [(AUTO, None), (EXPLICIT, "xla")])
def test_expert_and_tensor_parallelism(kind, chosen):
    arrays = gemm_trial.experts(20, 16, 256, 4, 2, F32)
    specs = dict.fromkeys(("weight_in", "weight_up"), P("data", None, "model"))
    specs["weight_out"] = P("data", "model")
    split = {k: place(make_mesh(kind), [x], [specs.get(k, P())])[0] for k, x in arrays.items()}
    actual = differentiated(moe_mlp, implementation=chosen, **SWIGLU)(split)
    assert_rounds_alike(actual, exact(oracle.moe_mlp, arrays, actual[0], **SWIGLU))
