"""Small checkpoints in Hugging Face's format, and a float64 oracle that reads their tensors."""

import json

import numpy as np
from safetensors.numpy import save_file

END = "<|end|>"
VOCABULARY, WIDTH, INNER, LAYERS, POSITIONS = 257, 64, 160, 2, 64
CONFIGS = {
    "gpt2": {"n_embd": WIDTH, "n_head": 2, "n_inner": INNER, "n_layer": LAYERS}
    | {"n_positions": POSITIONS, "layer_norm_epsilon": 1e-3},
    "llama": {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "rope_theta": 500.0}
    | {"max_position_embeddings": POSITIONS, "rms_norm_eps": 1e-3},
}
EXPERTS, CHOSEN, WINDOW = 4, 2, 5
# The second layer of this Qwen3-MoE is dense.
CONFIGS["qwen3_moe"] = CONFIGS["llama"] | {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
CONFIGS["qwen3_moe"] |= {"moe_intermediate_size": INNER, "mlp_only_layers": [1]}
CONFIGS["gpt_oss"] = CONFIGS["llama"] | {
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "sliding_window": WINDOW,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
}


def write_tokenizer(folder, **settings):
    """Token `n` is the byte `n`, and the last token ends a text."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(hidden)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 3, "stride": 0, "strategy": "LongestFirst"},
        "added_tokens": [{"id": 256, "content": END, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": letters, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _mixture_shapes(architecture):
    shapes = _shapes("llama")
    for n in range(LAYERS):
        attention, mlp = f"model.layers.{n}.self_attn", f"model.layers.{n}.mlp"
        if architecture == "qwen3_moe":
            shapes |= {f"{attention}.{part}_norm.weight": (32,) for part in "qk"}
            if n == 0:
                shapes[f"{mlp}.gate.weight"] = (EXPERTS, WIDTH)
                for part in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
                    shape = shapes.pop(f"{mlp}.{part}")
                    shapes |= {f"{mlp}.experts.{e}.{part}": shape for e in range(EXPERTS)}
            continue
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith(mlp)}
        shapes |= {f"{mlp}.router.weight": (EXPERTS, WIDTH), f"{attention}.sinks": (8,)}
        for name in [f"{mlp}.router", *(f"{attention}.{part}_proj" for part in "qkvo")]:
            shapes[f"{name}.bias"] = shapes[f"{name}.weight"][:1]
        for part, shape in {"gate_up": (WIDTH, 2 * INNER), "down": (INNER, WIDTH)}.items():
            shapes[f"{mlp}.experts.{part}_proj"] = (EXPERTS, *shape)
            shapes[f"{mlp}.experts.{part}_proj_bias"] = (EXPERTS, shape[1])
    return shapes


def _shapes(architecture):
    if architecture in ("qwen3_moe", "gpt_oss"):
        return _mixture_shapes(architecture)
    if architecture == "gpt2":
        layer = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
        layer |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, INNER), "mlp.c_proj": (INNER, WIDTH)}
        parts = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
        parts["ln_f"] = (WIDTH,)
        biases = {f"{name}.bias": shape[-1:] for name, shape in parts.items()}
        parts |= {"wte": (VOCABULARY, WIDTH), "wpe": (POSITIONS, WIDTH)}
        return {f"{name}.weight": shape for name, shape in parts.items()} | biases
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (8 * 32, WIDTH),
        "self_attn.k_proj": (2 * 32, WIDTH),
        "self_attn.v_proj": (2 * 32, WIDTH),
        "self_attn.o_proj": (WIDTH, 8 * 32),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }
    parts = {f"model.layers.{n}.{k}": shape for n in range(LAYERS) for k, shape in layer.items()}
    parts |= {"model.norm": (WIDTH,)}
    parts |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    return {f"{name}.weight": shape for name, shape in parts.items()}


def write(folder, architecture, biases=(), **changes):
    """Writes a random checkpoint, and returns its tensors. `biases` names Llama's projections."""
    random = np.random.default_rng(0)
    shapes = _shapes(architecture)
    shapes |= {
        name.replace("weight", "bias"): shape[:1]
        for name, shape in shapes.items()
        if name.split(".")[-2] in biases
    }
    tensors = {
        name: random.normal(len(shape) == 1 and "weight" in name, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    config = {"model_type": architecture, "vocab_size": VOCABULARY, **CONFIGS[architecture]}
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(tensors, folder / "model.safetensors")
    write_tokenizer(folder)
    return tensors


def _attend(query, key, value, window=None, sinks=-np.inf):
    """On `[T, heads, D]`, causally."""
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = np.einsum("thd,shd->hts", query, key) / np.sqrt(query.shape[-1])
    weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
    if window:
        weights = np.triu(weights, 1 - window)
    sinks = np.exp(np.reshape(sinks, (-1, 1, 1)) - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True) + sinks
    return np.einsum("hts,shd->thd", weights, value).reshape(len(query), -1)


def _gpt2(tensors, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-3)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][tokens] + tensors["wpe.weight"][: len(tokens)]
    for layer in (f"h.{n}" for n in range(LAYERS)):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(len(x), 3, 2, -1)
        x = x + linear(_attend(*qkv.swapaxes(0, 1)), f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ tensors["wte.weight"].T


def _llama(tensors, tokens, windows=(None,) * LAYERS):
    frequencies, gain = 500.0 ** -(np.arange(16) / 16), 1
    if is_gpt_oss := "model.layers.0.self_attn.sinks" in tensors:
        # Under its YaRN, frequency 6 is the first to turn less than once in 64 positions.
        frequencies, gain = (
            frequencies * np.interp(range(16), (0, 6), (1, 1 / 4)),
            1 + np.log(4) / 10,
        )
        windows = WINDOW, None

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-3) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def rope(x):
        angles = np.arange(len(x))[:, None, None] * frequencies
        turned = (x[..., :16] + 1j * x[..., 16:]) * gain * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def swiglu(x, name):
        gate, up = (linear(x, f"{name}.{part}_proj") for part in ("gate", "up"))
        return linear(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

    def clamped_swiglu(x, name, e):
        both = x @ tensors[f"{name}.gate_up_proj"][e] + tensors[f"{name}.gate_up_proj_bias"][e]
        gate, up = np.minimum(both[:, 0::2], 7), np.clip(both[:, 1::2], -7, 7)
        h = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
        return h @ tensors[f"{name}.down_proj"][e] + tensors[f"{name}.down_proj_bias"][e]

    def mlp(x, name):
        if not is_gpt_oss and f"{name}.gate.weight" not in tensors:
            return swiglu(x, name)
        odds = np.exp(linear(x, f"{name}.router" if is_gpt_oss else f"{name}.gate"))
        kept = odds * (odds >= np.sort(odds)[:, [-CHOSEN]])
        if is_gpt_oss:
            each = [clamped_swiglu(x, f"{name}.experts", e) for e in range(EXPERTS)]
        else:
            each = [swiglu(x, f"{name}.experts.{e}") for e in range(EXPERTS)]
        total = (kept if is_gpt_oss else odds).sum(-1, keepdims=True)
        return np.einsum("te,etd->td", kept / total, each)

    x = tensors["model.embed_tokens.weight"][tokens]
    for n, window in enumerate(windows):
        layer = f"model.layers.{n}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(len(x), -1, 32) for p in "qkv")
        if f"{layer}.self_attn.q_norm.weight" in tensors:
            q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        sinks = tensors.get(f"{layer}.self_attn.sinks", -np.inf)
        x = x + linear(_attend(rope(q), rope(k), v, window, sinks), f"{layer}.self_attn.o_proj")
        x = x + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return linear(norm(x, "model.norm"), "lm_head")


def oracle_logits(tensors, tokens, **options):
    """`[T, vocabulary]` for one whole sequence, with no cache."""
    wide = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    return (_gpt2 if "wte.weight" in tensors else _llama)(wide, np.asarray(tokens), **options)


def oracle_greedy(tensors, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(oracle_logits(tensors, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
