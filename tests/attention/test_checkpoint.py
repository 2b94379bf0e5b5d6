"""Under `jk.save_attention`, `jax.checkpoint` runs attention's forward kernel only once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from call_sites import call_sites
from lowering import lower

FORWARD, BACKWARD = "jaxkern_attention_forward", "jaxkern_attention_backward"
POLICIES = jax.checkpoint_policies
B, T, H, D = 2, 24, 2, 16
X = np.random.default_rng(0).standard_normal((B, T, H, D)).astype(jnp.bfloat16)


def plain(x, **options):
    return jk.dot_product_attention(x, -x, 2 * x, is_causal=True, **options)


def biased(x, **options):
    """Saves `residual_low` too."""
    return plain(x, bias=x[0, :, 0, 0], **options)


def with_residual(x, **options):
    out, residual = plain(x, return_residual=True, **options)
    return out * residual[..., None].astype(out.dtype)


def interleaved(x, **options):
    qkv = jnp.tile(x, 3).reshape(B, T, -1)
    return jk.interleaved.self_attention(qkv, heads=H, **options).reshape(x.shape)


def gradient(layer):
    return jax.value_and_grad(lambda x: layer(x).astype(np.float32).sum())


def checkpointed(attend, policy):
    # The sine's derivative needs the output, as the next projection's does.
    return jax.checkpoint(lambda x: jnp.sin(attend(x)), policy=policy)


def launches(layer, x=X):
    text = lower(gradient(layer), x)
    return call_sites(text, FORWARD), call_sites(text, BACKWARD)


@pytest.mark.host
@pytest.mark.parametrize("attend", [plain, biased, with_residual, interleaved, jax.vmap(plain)])
def test_policy_spares_the_second_forward_kernel(extension, attend):
    assert launches(checkpointed(attend, None)) == (2, 1)
    assert launches(checkpointed(attend, jk.save_attention)) == (1, 1)


@pytest.mark.host
def test_in_a_scan_over_layers(extension):
    def model(policy, x):
        layer = checkpointed(jax.jit(plain), policy)
        return jax.lax.scan(lambda x, _: (layer(x), None), x, length=3)[0]

    assert launches(functools.partial(model, None)) == (2, 1)
    assert launches(functools.partial(model, jk.save_attention)) == (1, 1)


@pytest.mark.host
@pytest.mark.parametrize("is_manual", [False, True])
def test_on_several_devices(extension, is_manual):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    attend = jax.shard_map(plain, mesh=mesh, out_specs=P("data")) if is_manual else plain
    with jax.set_mesh(mesh):
        assert launches(checkpointed(attend, None), x) == (2, 1)
        assert launches(checkpointed(attend, jk.save_attention), x) == (1, 1)


@pytest.mark.host
def test_names_serve_other_policies(extension):
    names = jk.ATTENTION_CHECKPOINT_NAMES
    assert names == ("jaxkern_attention_out", "jaxkern_attention_residual")
    both = POLICIES.save_from_both_policies(POLICIES.dots_saveable, jk.save_attention)
    assert launches(checkpointed(plain, both)) == (1, 1)
    assert launches(checkpointed(plain, POLICIES.save_only_these_names("mine", *names))) == (1, 1)
    for name in names:
        assert launches(checkpointed(plain, POLICIES.save_only_these_names(name))) == (2, 1)


@pytest.mark.host
def test_policy_saves_nothing_else():
    layer = checkpointed(lambda x: plain(jk.rms_norm(x)), jk.save_attention)
    saved = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(layer, x)[1], X))
    # The input, and the output and the residual with their low parts.
    assert sorted(x.shape for x in saved) == [(B, T, H)] * 2 + [X.shape] * 3


@pytest.mark.parametrize("attend", [plain, biased])
def test_policy_changes_no_gradient(implementation, attend):
    attend = functools.partial(attend, implementation=implementation, reproducible=True)
    saved, recomputed = (
        jax.jit(lambda x, policy=policy: jax.vjp(jax.checkpoint(attend, policy=policy), x)[1](x))(X)
        for policy in (jk.save_attention, None)
    )
    assert np.any(recomputed[0])
    np.testing.assert_array_equal(saved[0], recomputed[0])


@pytest.mark.gpu
def test_compiled_program_has_one_forward_kernel(implementation):
    attend = functools.partial(plain, implementation=implementation)
    for policy, expected in ((None, 2), (jk.save_attention, 1)):
        text = jax.jit(gradient(checkpointed(attend, policy))).lower(X).compile().as_text()
        assert text.count(f'custom_call_target="{FORWARD}"') == expected
