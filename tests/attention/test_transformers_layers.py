"""Layers of current models against Hugging Face transformers. Skipped without PyTorch.

Every norm, rope, activation and attention is jaxkern's. Plain JAX only multiplies, adds and moves.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

# Of an array's largest element. TF32 anywhere would give about 1e-3.
TOLERANCE = 2e-5
B, T, FEATURES, H, K, D = 2, 13, 40, 4, 2, 16
# DeepSeek's features of a head without and with rope, of a value, and of the latent.
NOPE, ROPE, VALUE, LATENT = 12, 8, 20, 24


@pytest.fixture(autouse=True)
def _exact_and_on_the_kernels(implementation):
    with jax.default_matmul_precision("highest"), jk.default_implementation(implementation):
        yield


def build(torch, architecture, **options):
    """A model that is its layers alone, with no norm's scale at a value that does nothing."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": FEATURES, "intermediate_size": 56}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": H, "num_key_value_heads": K}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(architecture, **sizes | tokens | options)
    model = transformers.AutoModel.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    model.norm = torch.nn.Identity()
    for parameter in model.layers.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def stacked(model, read=lambda parameter: parameter.detach()):
    """Each parameter, or what `read` makes of it, with a first axis of layers."""
    layers = [{k: read(x).numpy() for k, x in y.named_parameters()} for y in model.layers]
    return jax.tree.map(lambda *xs: np.stack(xs), *layers)


def draw(seed):
    return np.random.default_rng(seed).standard_normal((B, T, FEATURES), np.float32)


def assert_close(actual, expected, name):
    largest = abs(expected).max()
    assert largest > 0, name
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * largest, err_msg=name)


def assert_matches(torch, model, layer, settings=(), **inputs):
    """Scans `layer(x, parameters, *settings)` over the layers, forward and backward."""
    their_x = torch.tensor(draw(0), requires_grad=True)
    out = model(inputs_embeds=their_x, use_cache=False, **inputs).last_hidden_state
    out.backward(torch.tensor(draw(1)))
    expected = stacked(model, lambda parameter: parameter.grad)
    expected |= {"out": out.detach().numpy(), "x": their_x.grad.numpy()}

    def layers(x, parameters):
        return jax.lax.scan(lambda x, own: (layer(x, *own), None), x, (parameters, *settings))[0]

    @jax.jit
    def both_passes(x, parameters):
        out, vjp = jax.vjp(layers, x, parameters)
        x_grad, grads = vjp(draw(1))
        return grads | {"out": out, "x": x_grad}

    actual = both_passes(draw(0), stacked(model))
    for name, theirs in expected.items():
        assert_close(actual[name], theirs, name)


def project(x, p, *names):
    """The attention's projections of these names, side by side."""
    y = x @ jnp.concatenate([p[f"self_attn.{name}.weight"] for name in names]).T
    if f"self_attn.{names[0]}.bias" in p:
        y += jnp.concatenate([p[f"self_attn.{name}.bias"] for name in names])[None, None]
    return y


def output(heads, p):
    return project(heads.reshape(*heads.shape[:2], -1), p, "o_proj")


def gated_mlp(x, p, activation):
    gate, up, down = (p[f"mlp.{name}_proj.weight"].T for name in ("gate", "up", "down"))
    return jk.mlp(x, (gate, up), None, down, activation=activation, gated=True)


def llama_layer(x, p, attend):
    y = attend(jk.rms_norm(x, p["input_layernorm.weight"]))
    y, x = jk.add_rms_norm(output(y, p), x, p["post_attention_layernorm.weight"])
    return x + gated_mlp(y, p, "silu")


def test_gemma_3_scans_over_a_local_and_a_global_layer(torch):
    thetas = {"sliding_attention": 1e2, "full_attention": 1e4}
    model = build(
        torch,
        "gemma3_text",
        num_hidden_layers=2,
        layer_types=list(thetas),
        rope_parameters={k: {"rope_type": "default", "rope_theta": x} for k, x in thetas.items()},
        head_dim=D,
        sliding_window=4,
        query_pre_attn_scalar=24,
    )

    def layer(x, p, reach, frequencies):
        def norm(x, name):
            return jk.rms_norm(x, p[f"{name}.weight"], scale_offset=1)

        def heads(name):
            return project(y, p, f"{name}_proj").reshape(B, T, -1, D)

        y = norm(x, "input_layernorm")
        query, key = (
            jk.rope(norm(heads(s), f"self_attn.{s}_norm"), np.arange(T), frequencies=frequencies)
            for s in "qk"
        )
        y = jk.dot_product_attention(
            query, key, heads("v"), scale=24**-0.5, is_causal=True, local_window_size=reach
        )
        x += norm(output(y, p), "post_attention_layernorm")
        y = gated_mlp(norm(x, "pre_feedforward_layernorm"), p, "gelu_tanh")
        return x + norm(y, "post_feedforward_layernorm")

    frequencies = np.float32([theta ** -(np.arange(0, D, 2) / D) for theta in thetas.values()])
    assert_matches(torch, model, layer, (np.int32([3, 2**31 - 1]), frequencies))


def test_qwen2_vl_rotates_by_time_height_and_width(torch):
    sections = [1, 2, 2]
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}
    model = build(torch, "qwen2_vl_text", rope_parameters=rope, rms_norm_eps=1e-6)
    positions = np.random.default_rng(2).integers(0, 20, (3, B, T))

    def layer(x, p):
        def attend(x):
            inputs = jk.rope_qkv(
                project(x, p, "q_proj", "k_proj", "v_proj"),
                np.moveaxis(positions, 0, -1),
                heads=H,
                key_heads=K,
                base=50.0,
                axes=np.repeat(range(3), sections),
            )
            return jk.dot_product_attention(*inputs, is_causal=True)

        return llama_layer(x, p, attend)

    assert_matches(torch, model, layer, position_ids=torch.tensor(positions))


def deepseek_v3(torch):
    ranks = {"q_lora_rank": 28, "kv_lora_rank": LATENT}
    sizes = {"qk_nope_head_dim": NOPE, "qk_rope_head_dim": ROPE, "v_head_dim": VALUE}
    return build(torch, "deepseek_v3", num_key_value_heads=H, **ranks, **sizes)


def query_and_latent(x, p, positions):
    """`[B, T, H, NOPE + ROPE]` and `[B, T, 1, LATENT + ROPE]`, each with its end rotated."""
    query = jk.rms_norm(project(x, p, "q_a_proj"), p["self_attn.q_a_layernorm.weight"])
    query = project(query, p, "q_b_proj").reshape(B, -1, H, NOPE + ROPE)
    latent = project(x, p, "kv_a_proj_with_mqa")[:, :, None]
    normed = jk.rms_norm(latent[..., :LATENT], p["self_attn.kv_a_layernorm.weight"])
    return (
        jk.rope(query, positions, rotary_start=NOPE, interleaved=True),
        jk.rope(
            latent.at[..., :LATENT].set(normed), positions, rotary_start=LATENT, interleaved=True
        ),
    )


def test_deepseek_v3(torch):
    def layer(x, p):
        def attend(x):
            query, latent = query_and_latent(x, p, np.arange(T))
            expanded = project(latent[:, :, 0, :LATENT], p, "kv_b_proj").reshape(B, T, H, -1)
            key = jnp.concatenate([expanded[..., :NOPE], latent[..., LATENT:].repeat(H, 2)], -1)
            return jk.dot_product_attention(query, key, expanded[..., NOPE:], is_causal=True)

        return llama_layer(x, p, attend)

    assert_matches(torch, deepseek_v3(torch), layer)


def test_deepseek_v3_decodes_from_a_latent_cache(torch):
    model, theirs = deepseek_v3(torch), []
    model.layers[0].self_attn.register_forward_hook(lambda _, __, out: theirs.append(out[0]))
    model(inputs_embeds=torch.tensor(draw(0)), use_cache=False)
    p = {name: x[0] for name, x in stacked(model).items()}
    # Absorbed into the query and the output, so that no key or value is ever expanded.
    up = p["self_attn.kv_b_proj.weight"].reshape(H, NOPE + VALUE, LATENT)
    to_key, to_value = np.split(up, [NOPE], 1)

    @jax.jit
    def step(x, cache, past):
        query, latent = query_and_latent(jk.rms_norm(x, p["input_layernorm.weight"]), p, past[None])
        cache, _ = jk.append_kv(cache, None, latent, None, past)
        absorbed = jnp.einsum("bthn,hnl->bthl", query[..., :NOPE], to_key)
        query = jnp.concatenate([absorbed, query[..., NOPE:]], -1)
        out = jk.decode_attention(
            query, cache, None, past + 1, value_size=LATENT, scale=(NOPE + ROPE) ** -0.5
        )
        return output(jnp.einsum("bthl,hvl->bthv", out, to_value), p), cache

    cache = jnp.full((B, 16, 1, LATENT + ROPE), np.nan, np.float32)
    for past, token in enumerate(np.split(draw(0), T, 1)):
        out, cache = step(token, cache, np.int32(past))
        assert_close(out[:, 0], theirs[0][:, past].detach().numpy(), f"token {past}")
