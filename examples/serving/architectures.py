"""Turns each architecture's settings and tensors into a `Model`."""

import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxkern as jk
from serving import InputError
from serving.checkpoint import Checkpoint
from serving.model import Config, Layer, Linear, Model, Norm
from serving.settings import Settings, choice, count, number, read_settings

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}
# The tensors of the model itself, which heads for other tasks are not.
_OWN = re.compile(r"(h|layers|norm|lm_head)\.")
# Older checkpoints also store masks and frequencies, which follow from the config.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class _Loader:
    """Puts tensors on the device. Each matrix is quantized as it arrives, to keep the peak low."""

    def __init__(self, checkpoint: Checkpoint, dtype: DTypeLike, int8: bool) -> None:
        self.tensors, self.dtype, self.int8 = checkpoint.tensors(), dtype, int8

    def table(self, name: str, rows: int, width: int) -> jax.Array:
        return jnp.asarray(self.tensors.read(f"{name}.weight", rows, width), self.dtype)

    def norm(self, name: str, width: int, *, biased: bool = False) -> Norm:
        scale = self.tensors.read(f"{name}.weight", width)
        norm = Norm(scale, self.tensors.read(f"{name}.bias", width) if biased else None)
        return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), norm)

    def _linear(self, weight: np.ndarray | jax.Array, bias: np.ndarray | None) -> Linear:
        weight, bias = jax.tree.map(lambda array: jnp.asarray(array, self.dtype), (weight, bias))
        return Linear(jk.quantize(weight) if self.int8 else weight, bias)

    def conv1d(self, name: str, inputs: int, outputs: int) -> Linear:
        """GPT-2's linear layer, which is stored as `[inputs, outputs]`."""
        weight = self.tensors.read(f"{name}.weight", inputs, outputs)
        return self._linear(weight, self.tensors.read(f"{name}.bias", outputs))

    def linear(self, inputs: int, outputs: dict[str, int], *, biased: bool = False) -> Linear:
        """PyTorch's linear layers on one input, side by side, so that one GEMM does them all."""
        weights = [self.tensors.read(f"{name}.weight", n, inputs) for name, n in outputs.items()]
        biases = (self.tensors.read(f"{name}.bias", n) for name, n in outputs.items())
        bias = np.concatenate([*biases]) if biased else None
        return self._linear(jnp.concatenate(weights).T, bias)

    def layer_names(self, prefix: str, layers: int) -> list[str]:
        if any(name.startswith(f"{prefix}.{layers}.") for name in self.tensors.unread):
            raise InputError(f"config.json has {layers} layers, but the weights have more")
        return [f"{prefix}.{index}" for index in range(layers)]

    def head(self, embedding: jax.Array, tied: bool) -> Linear:
        if tied and "lm_head.weight" not in self.tensors:
            return self._linear(embedding.T, None)
        return self.linear(embedding.shape[1], {"lm_head": len(embedding)})

    def require_all_read(self) -> None:
        for name in sorted(self.tensors.unread):
            if _OWN.match(name) and not name.endswith(_DERIVED):
                raise InputError(f"the weights hold {name}, which config.json does not call for")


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
    if kinds is None:
        kinds = ["full_attention" if window is None else "sliding_attention"] * layers
    if len(kinds) != layers:
        raise InputError(f"num_hidden_layers is {layers}, but layer_types has {len(kinds)} entries")
    for kind in kinds:
        choice("one of layer_types", kind, ["full_attention", "sliding_attention"])
    return tuple(
        count(settings, "sliding_window") if kind == "sliding_attention" else None for kind in kinds
    )


def _gpt2(settings: Settings, open_weights: Callable[[], _Loader]) -> Model:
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

    def layer(name: str) -> Layer:
        return Layer(
            attention_norm=weights.norm(f"{name}.ln_1", width, biased=True),
            qkv=weights.conv1d(f"{name}.attn.c_attn", width, 3 * width),
            attention_out=weights.conv1d(f"{name}.attn.c_proj", width, width),
            mlp_norm=weights.norm(f"{name}.ln_2", width, biased=True),
            mlp_in=weights.conv1d(f"{name}.mlp.c_fc", width, inner),
            mlp_out=weights.conv1d(f"{name}.mlp.c_proj", inner, width),
        )

    embedding = weights.table("wte", count(settings, "vocab_size"), width)
    model = Model(
        config,
        embedding,
        layers=[*map(layer, weights.layer_names("h", layers))],
        final_norm=weights.norm("ln_f", width, biased=True),
        head=weights.head(embedding, settings["tie_word_embeddings"]),
        position_embedding=weights.table("wpe", config.max_positions, width),
    )
    weights.require_all_read()
    return model


def _rope_frequencies(rope: Settings, head_size: int) -> np.ndarray:
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError("unsupported architecture: rope_parameters are given for each layer type")
    choice("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
    kind = choice("rope_type", rope.get("rope_type"), ["default", "linear", "llama3"])
    frequencies = number(rope, "rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "linear":
        return frequencies / number(rope, "factor")
    if kind == "llama3":
        # High frequencies stay, and those that rotate little in the original context are scaled.
        rotations = frequencies * number(rope, "original_max_position_embeddings") / (2 * np.pi)
        low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
        if low > high:
            raise InputError(
                f"low_freq_factor in config.json exceeds high_freq_factor: {low} and {high}"
            )
        return frequencies * np.interp(rotations, (low, high), (1 / number(rope, "factor"), 1))
    return frequencies


def _biases(settings: Settings) -> tuple[bool, bool, bool]:
    """Whether the qkv projection, attention's output and the MLP have any."""
    if settings["model_type"] == "llama":
        return settings["attention_bias"], settings["attention_bias"], settings["mlp_bias"]
    return settings["model_type"] == "qwen2", False, False


def _llama(settings: Settings, open_weights: Callable[[], _Loader]) -> Model:
    width, inner = count(settings, "hidden_size"), count(settings, "intermediate_size")
    heads, layers = count(settings, "num_attention_heads"), count(settings, "num_hidden_layers")
    config = Config(
        heads=heads,
        key_heads=count(settings, "num_key_value_heads"),
        # Qwen2's and Ministral's configs leave this to the model.
        head_size=settings.get("head_dim") or width // heads,
        max_positions=count(settings, "max_position_embeddings"),
        norm="rms",
        epsilon=number(settings, "rms_norm_eps"),
        activation=_activation(settings, "hidden_act"),
        gated=True,
        windows=_windows(settings, layers),
    )
    _require_multiple("num_attention_heads", heads, "num_key_value_heads", config.key_heads)
    frequencies = _rope_frequencies(settings["rope_parameters"], config.head_size)
    queries, keys = heads * config.head_size, config.key_heads * config.head_size
    qkv_bias, out_bias, mlp_bias = _biases(settings)
    weights = open_weights()

    def layer(name: str) -> Layer:
        def linear(part: str, inputs: int, biased: bool, **outputs: int) -> Linear:
            sizes = {f"{name}.{part}.{key}": size for key, size in outputs.items()}
            return weights.linear(inputs, sizes, biased=biased)

        return Layer(
            attention_norm=weights.norm(f"{name}.input_layernorm", width),
            qkv=linear("self_attn", width, qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            attention_out=linear("self_attn", queries, out_bias, o_proj=width),
            mlp_norm=weights.norm(f"{name}.post_attention_layernorm", width),
            mlp_in=linear("mlp", width, mlp_bias, gate_proj=inner, up_proj=inner),
            mlp_out=linear("mlp", inner, mlp_bias, down_proj=width),
        )

    embedding = weights.table("embed_tokens", count(settings, "vocab_size"), width)
    model = Model(
        config,
        embedding,
        layers=[*map(layer, weights.layer_names("layers", layers))],
        final_norm=weights.norm("norm", width),
        head=weights.head(embedding, settings["tie_word_embeddings"]),
        rope_frequencies=jnp.asarray(frequencies, jnp.float32),
    )
    weights.require_all_read()
    return model


# transformers reads a Mistral that has `layer_types` as a Ministral.
_ARCHITECTURES = {"gpt2": _gpt2} | dict.fromkeys(["llama", "mistral", "ministral", "qwen2"], _llama)


def load(checkpoint: Checkpoint, dtype: DTypeLike | None = None, *, int8: bool = False) -> Model:
    """`dtype` is by default the one in the config on a GPU, and otherwise float32."""
    settings = read_settings(checkpoint, _ARCHITECTURES)
    if dtype is None:
        stored = None if jax.default_backend() == "cpu" else settings.get("dtype")
        dtype = stored if stored in ("bfloat16", "float16") else "float32"
    build = _ARCHITECTURES[settings["model_type"]]
    return build(settings, functools.partial(_Loader, checkpoint, dtype, int8))
