"""A `vmap` over no entries on Explicit axes, where a `shard_map` can crash the compiler."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from meshes import EXPLICIT, make_mesh, place
from registry.contract_row import both_passes
from registry.marks import every_row


@pytest.mark.host
@every_row
def test_gradients_of_no_entries(row):
    first, *shared = row.arguments()
    arguments = (np.zeros((0, *first.shape), first.dtype), *shared)
    specs = [P(*(None if axis == "data" else axis for axis in spec)) for spec in row.specs]
    specs[0] = P("data", *specs[0])
    axes = (0, *(None for _ in shared))

    def run(*xs):
        functions = (row.bound(None), row.bound("xla"))
        each = [jax.vmap(both_passes(f), axes)(*xs)[1] for f in functions]
        return each, [both_passes(jax.vmap(f, axes))(*xs)[1] for f in functions]

    with jax.set_mesh(mesh := make_mesh(EXPLICIT)):
        each, summed = jax.jit(run)(*place(mesh, arguments, specs))
    for grads in each:
        assert [x.shape for x in grads] == [(0, *x.shape) for x in row.arguments()]
    for grads in summed:
        assert [x.shape for x in grads] == [x.shape for x in arguments]
        assert not any(np.any(np.asarray(x)) for x in grads)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_gradient_of_decoding_for_no_entries(wrap, implementation):
    devices = jax.devices()[:2] if implementation else jax.devices("cpu")[:2]
    mesh = jax.make_mesh((len(devices),), ("model",), (EXPLICIT,), devices=devices)

    def loss(query, cache):
        return jk.decode_attention(query, cache, cache, 3, implementation=implementation).sum()

    arrays = np.zeros((0, 2, 1, 2, 8), np.float32), np.zeros((0, 2, 4, 2, 8), np.float32)
    with jax.set_mesh(mesh):
        placed = place(mesh, arrays, [P(None, None, None, "model")] * 2)
        grads = wrap(jax.vmap(jax.jit(jax.grad(loss, (0, 1)))))(*placed)
    assert [x.shape for x in grads] == [x.shape for x in arrays]
