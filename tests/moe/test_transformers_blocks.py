"""`moe_mlp` against the sparse blocks of Hugging Face transformers. Skipped without PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

# Of an array's largest element. TF32 anywhere would give about 1e-3.
TOLERANCE = 2e-5
# All different, so that a matrix's shape tells its layout.
FEATURES, WIDTH, EXPERTS, TOP_K, TOKENS = 32, 24, 6, 3, (2, 37)


def sparse_block(torch, architecture, **options):
    """From a whole model, which is what initializes the parameters."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=8,
        hidden_size=FEATURES,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        num_experts_per_tok=TOP_K,
        **options,
    )
    model = transformers.AutoModel.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    return model.layers[0].mlp


def parameters(block):
    return {name: x.detach().numpy() for name, x in block.named_parameters()}


def draw(seed, shape=(*TOKENS, FEATURES)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_matches(torch, block, ours, x):
    """`ours` takes `x` and the block's parameters, so its gradients have their layout."""
    out_grad, their_x = draw(1, x.shape), torch.tensor(x, requires_grad=True)
    out = block(their_x)
    out = out[0] if isinstance(out, tuple) else out  # Some blocks add the router's scores.
    out.backward(torch.tensor(out_grad))
    expected = {name: parameter.grad for name, parameter in block.named_parameters()}
    expected |= {"out": out.detach(), "x": their_x.grad}

    @jax.jit
    def both_passes(x, parameters):
        out, vjp = jax.vjp(ours, x, parameters)
        x_grad, grads = vjp(out_grad)
        return grads | {"out": out, "x": x_grad}

    actual = both_passes(x, parameters(block))
    for name, theirs in expected.items():
        largest = float(theirs.abs().max())
        assert largest > 0, name
        np.testing.assert_allclose(
            actual[name], theirs.numpy(), rtol=0, atol=TOLERANCE * largest, err_msg=name
        )


def router_logits(x, weight):
    return jnp.dot(x, weight.T, precision="highest")


def as_in_out(matrices, rows):
    return matrices if matrices.shape[1] == rows else matrices.mT


@pytest.mark.parametrize("renormalizes", [True, False], ids=["renormalized", "plain"])
def test_qwen3_moe(torch, renormalizes, implementation):
    sizes = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
    block = sparse_block(
        torch, "qwen3_moe", **sizes, norm_topk_prob=renormalizes, initializer_range=0.25
    )

    def ours(x, p):
        weights, experts = jax.lax.top_k(jax.nn.softmax(router_logits(x, p["gate.weight"])), TOP_K)
        if renormalizes:
            weights /= weights.sum(-1, keepdims=True)
        return jk.moe_mlp(
            x,
            experts,
            weights,
            as_in_out(p["experts.gate_up_proj"], FEATURES),
            None,
            as_in_out(p["experts.down_proj"], WIDTH),
            activation="silu",
            gated=True,
            gate_first=True,
            precision="highest",
            implementation=implementation,
        )

    assert_matches(torch, block, ours, draw(0))


def test_gpt_oss(torch, implementation):
    sizes = {"num_local_experts": EXPERTS, "intermediate_size": WIDTH}
    block, x = sparse_block(torch, "gpt_oss", **sizes, initializer_range=0.25), draw(0)
    # Biases start at 0, where leaving them out would go unnoticed.
    block.experts.gate_up_proj_bias.data.normal_()
    block.experts.down_proj_bias.data.normal_()
    block.experts.gate_up_proj.data *= 4

    def route(x, p):
        logits = router_logits(x, p["router.weight"]) + p["router.bias"]
        logits, experts = jax.lax.top_k(logits, TOP_K)
        return experts, jax.nn.softmax(logits)

    def gate_and_up(interleaved):
        return interleaved[..., 0::2], interleaved[..., 1::2]

    def ours(x, p):
        return jk.moe_mlp(
            x,
            *route(x, p),
            gate_and_up(as_in_out(p["experts.gate_up_proj"], FEATURES)),
            gate_and_up(p["experts.gate_up_proj_bias"]),
            as_in_out(p["experts.down_proj"], WIDTH),
            p["experts.down_proj_bias"],
            activation="clamped_swiglu",
            gated=True,
            precision="highest",
            implementation=implementation,
        )

    p = parameters(block)
    chosen = np.asarray(jax.jit(route)(x, p)[0])
    matrices = as_in_out(p["experts.gate_up_proj"], FEATURES)[chosen].astype(float)
    before = np.einsum("btd,btkdw->btkw", x, matrices) + p["experts.gate_up_proj_bias"][chosen]
    gate, up = gate_and_up(before)
    for is_clamped in (gate > 7, up > 7, up < -7):
        assert 0.05 < is_clamped.mean() < 0.25
    # The gradient jumps at a limit, so no rounding may decide on which side a value lies.
    is_clear = (abs(abs(before) - 7) > 1e-3).all((0, 2, 3))
    assert is_clear.mean() > 0.75
    assert_matches(torch, block, ours, np.ascontiguousarray(x[:, is_clear]))
