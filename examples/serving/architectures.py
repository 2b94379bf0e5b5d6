"""Turns each architecture's settings and tensors into a `Model`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from serving import InputError
from serving.checkpoint import Checkpoint
from serving.mlps import experts_per_token, load_mlp
from serving.model import Config, Layer, Linear, Model
from serving.rope import read_rope
from serving.schemes import read_scheme
from serving.settings import Settings, choice, count, number, read_settings
from serving.weights import Weights

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


def _require_multiple(name: str, value: int, part_name: str, part: int) -> None:
    if value % part:
        raise InputError(
            f"{name} in config.json must be a multiple of {part_name}, got {value} and {part}"
        )


def _activation(settings: Settings, key: str) -> str:
    return _ACTIVATIONS[choice(key, settings[key], _ACTIVATIONS)]


def _windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
    window, kinds = settings.get("sliding_window"), settings.get("layer_types")
    if settings["model_type"] in ("gpt2", "llama"):
        # In these two, transformers shortens its cache to the sliding window but masks nothing.
        choice("sliding_window", window, [None])
    uniform = ["full_attention" if window is None else "sliding_attention"] * layers
    if kinds is None:
        kinds = uniform
    elif settings["model_type"] == "qwen3_moe":  # Its masks ignore layer_types.
        choice("layer_types", kinds, [uniform])
    if len(kinds) != layers:
        raise InputError(f"num_hidden_layers is {layers}, but layer_types has {len(kinds)} entries")
    for kind in kinds:
        choice("one of layer_types", kind, ["full_attention", "sliding_attention"])
    return tuple(
        count(settings, "sliding_window") if kind == "sliding_attention" else None for kind in kinds
    )


def _gpt2(settings: Settings, open_weights: Callable[[], Weights]) -> Model:
    width, heads, layers = (count(settings, key) for key in ("n_embd", "n_head", "n_layer"))
    _require_multiple("n_embd", width, "n_head", heads)
    inner = settings["n_inner"] or 4 * width
    config = Config(
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        max_positions=count(settings, "n_positions"),
        norm="layer",
        epsilon=number(settings, "layer_norm_epsilon"),
        activation=_activation(settings, "activation_function"),
        gated=False,
        windows=_windows(settings, layers),
    )
    weights = open_weights()

    def conv1d(name: str, inputs: int, outputs: int) -> Linear:
        return weights.linear(inputs, {name: outputs}, biased=True, conv1d=True)

    def layer(name: str) -> Layer:
        return Layer(
            attention_norm=weights.norm(f"{name}.ln_1", width, biased=True),
            qkv=conv1d(f"{name}.attn.c_attn", width, 3 * width),
            attention_out=conv1d(f"{name}.attn.c_proj", width, width),
            mlp_norm=weights.norm(f"{name}.ln_2", width, biased=True),
            mlp_in=conv1d(f"{name}.mlp.c_fc", width, inner),
            mlp_out=conv1d(f"{name}.mlp.c_proj", inner, width),
        )

    embedding = weights.floats("wte.weight", count(settings, "vocab_size"), width)
    model = Model(
        config,
        embedding,
        layers=[*map(layer, weights.layer_names("h", layers))],
        final_norm=weights.norm("ln_f", width, biased=True),
        head=weights.head(embedding, settings["tie_word_embeddings"]),
        position_embedding=weights.floats("wpe.weight", config.max_positions, width),
    )
    weights.require_all_read()
    return model


def _attention_biases(settings: Settings) -> tuple[bool, bool]:
    """Whether the qkv projection and the output have any."""
    if settings["model_type"] in ("mistral", "ministral", "qwen2"):
        return settings["model_type"] == "qwen2", False
    return settings["attention_bias"], settings["attention_bias"]


def _llama(settings: Settings, open_weights: Callable[[], Weights]) -> Model:
    is_gpt_oss = settings["model_type"] == "gpt_oss"
    is_qwen3 = settings["model_type"] in ("qwen3", "qwen3_moe")
    width = count(settings, "hidden_size")
    heads, layers = count(settings, "num_attention_heads"), count(settings, "num_hidden_layers")
    # Some configs leave this to the model.
    head_size = settings.get("head_dim") or width // heads
    frequencies, attention_factor = read_rope(settings, head_size)
    config = Config(
        heads=heads,
        key_heads=count(settings, "num_key_value_heads"),
        head_size=head_size,
        max_positions=count(settings, "max_position_embeddings"),
        norm="rms",
        epsilon=number(settings, "rms_norm_eps"),
        activation="clamped_swiglu" if is_gpt_oss else _activation(settings, "hidden_act"),
        gated=True,
        windows=_windows(settings, layers),
        attention_factor=attention_factor,
        experts_per_token=experts_per_token(settings),
        normalize_routing=is_gpt_oss or bool(settings.get("norm_topk_prob")),
    )
    _require_multiple("num_attention_heads", heads, "num_key_value_heads", config.key_heads)
    queries, keys = heads * head_size, config.key_heads * head_size
    qkv_bias, out_bias = _attention_biases(settings)
    weights = open_weights()

    def layer(index: int, name: str) -> Layer:
        part = f"{name}.self_attn"
        projections = {f"{part}.q_proj": queries, f"{part}.k_proj": keys, f"{part}.v_proj": keys}
        return Layer(
            weights.norm(f"{name}.input_layernorm", width),
            weights.linear(width, projections, biased=qkv_bias),
            weights.linear(queries, {f"{part}.o_proj": width}, biased=out_bias),
            weights.norm(f"{name}.post_attention_layernorm", width),
            *load_mlp(settings, weights, f"{name}.mlp", index),
            query_norm=weights.vector(f"{part}.q_norm.weight", head_size) if is_qwen3 else None,
            key_norm=weights.vector(f"{part}.k_norm.weight", head_size) if is_qwen3 else None,
            sinks=weights.vector(f"{part}.sinks", heads) if is_gpt_oss else None,
        )

    embedding = weights.floats("embed_tokens.weight", count(settings, "vocab_size"), width)
    model = Model(
        config,
        embedding,
        layers=[layer(*each) for each in enumerate(weights.layer_names("layers", layers))],
        final_norm=weights.norm("norm", width),
        head=weights.head(embedding, settings["tie_word_embeddings"]),
        rope_frequencies=jnp.asarray(frequencies, jnp.float32),
    )
    weights.require_all_read()
    return model


# transformers reads a Mistral that has `layer_types` as a Ministral.
_LLAMAS = ["llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"]
_ARCHITECTURES = {"gpt2": _gpt2} | dict.fromkeys(_LLAMAS, _llama)


def load(
    checkpoint: Checkpoint, dtype: DTypeLike | None = None, *, quantize: str | None = None
) -> Model:
    """`dtype` is by default the one in the config on a GPU, and otherwise float32.

    `quantize` is a format of `jk.quantize`, for a checkpoint in floats.
    """
    settings = read_settings(checkpoint, _ARCHITECTURES)
    scheme = read_scheme(settings)
    if scheme and quantize:
        raise InputError(
            f"{checkpoint.name} is already quantized; run it as it is, or quantize the original"
        )
    if dtype is None:
        stored = None if jax.default_backend() == "cpu" else settings.get("dtype")
        dtype = stored if stored in ("bfloat16", "float16") else "float32"
    build = _ARCHITECTURES[settings["model_type"]]
    return build(settings, lambda: Weights(checkpoint.tensors(), dtype, scheme, quantize))
