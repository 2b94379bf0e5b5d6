"""Turns each architecture's settings and tensors into a `Model`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxkern as jk
from serving import InputError
from serving.checkpoint import Checkpoint
from serving.model import Config, Layer, Linear, Model, Norm
from serving.settings import Settings

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


class _Loader:
    """Puts tensors on the device. Each matrix is quantized as it arrives, to keep the peak low."""

    def __init__(self, checkpoint: Checkpoint, dtype: DTypeLike, int8: bool) -> None:
        self.tensors, self.dtype, self.int8 = checkpoint.tensors(), dtype, int8

    def table(self, name: str, rows: int, width: int) -> jax.Array:
        return jnp.asarray(self.tensors.read(f"{name}.weight", rows, width), self.dtype)

    def _bias(self, name: str, size: int) -> np.ndarray | None:
        return self.tensors.read(f"{name}.bias", size) if f"{name}.bias" in self.tensors else None

    def norm(self, name: str, width: int) -> Norm:
        norm = Norm(self.tensors.read(f"{name}.weight", width), self._bias(name, width))
        return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), norm)

    def _linear(self, weight: np.ndarray | jax.Array, bias: np.ndarray | None) -> Linear:
        weight, bias = jax.tree.map(lambda array: jnp.asarray(array, self.dtype), (weight, bias))
        return Linear(jk.quantize(weight) if self.int8 else weight, bias)

    def conv1d(self, name: str, inputs: int, outputs: int) -> Linear:
        """GPT-2's linear layer, which is stored as `[inputs, outputs]`."""
        weight = self.tensors.read(f"{name}.weight", inputs, outputs)
        return self._linear(weight, self._bias(name, outputs))

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        """PyTorch's linear layers on one input, side by side, so that one product does them all."""
        weights = [self.tensors.read(f"{name}.weight", n, inputs) for name, n in outputs.items()]
        biases = [self._bias(name, n) for name, n in outputs.items()]
        bias = None if all(each is None for each in biases) else np.concatenate(biases)
        return self._linear(jnp.concatenate(weights).T, bias)

    def layer_names(self, prefix: str, count: int) -> list[str]:
        if any(name.startswith(f"{prefix}.{count}.") for name in self.tensors):
            raise InputError(f"config.json has {count} layers, but the weights have more")
        return [f"{prefix}.{index}" for index in range(count)]

    def head(self, embedding: jax.Array, tied: bool) -> Linear:
        if tied and "lm_head.weight" not in self.tensors:
            return self._linear(embedding.T, None)
        return self.linear(embedding.shape[1], {"lm_head": len(embedding)})


def _require_multiple(name: str, value: int, part_name: str, part: int) -> None:
    if value % part:
        raise InputError(
            f"{name} in config.json must be a multiple of {part_name}, got {value} and {part}"
        )


def _gpt2(settings: Settings, open_weights: Callable[[], _Loader]) -> Model:
    settings.choice("scale_attn_weights", [True], True)
    settings.choice("scale_attn_by_inverse_layer_idx", [False], False)
    width, heads = settings.count("n_embd"), settings.count("n_head")
    _require_multiple("n_embd", width, "n_head", heads)
    inner = settings.count("n_inner", 4 * width)
    config = Config(
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        max_positions=settings.count("n_positions"),
        norm="layer",
        epsilon=settings.number("layer_norm_epsilon", 1e-5),
        activation=_ACTIVATIONS[settings.choice("activation_function", _ACTIVATIONS, "gelu_new")],
        gated=False,
    )
    weights = open_weights()

    def layer(name: str) -> Layer:
        return Layer(
            attention_norm=weights.norm(f"{name}.ln_1", width),
            qkv=weights.conv1d(f"{name}.attn.c_attn", width, 3 * width),
            attention_out=weights.conv1d(f"{name}.attn.c_proj", width, width),
            mlp_norm=weights.norm(f"{name}.ln_2", width),
            mlp_in=weights.conv1d(f"{name}.mlp.c_fc", width, inner),
            mlp_out=weights.conv1d(f"{name}.mlp.c_proj", inner, width),
        )

    embedding = weights.table("wte", settings.count("vocab_size"), width)
    return Model(
        config,
        embedding,
        layers=[*map(layer, weights.layer_names("h", settings.count("n_layer")))],
        final_norm=weights.norm("ln_f", width),
        head=weights.head(embedding, settings.get("tie_word_embeddings", True)),
        position_embedding=weights.table("wpe", config.max_positions, width),
    )


def _rope_frequencies(settings: Settings, head_size: int) -> np.ndarray:
    # transformers 5 gathers in `rope_parameters` what version 4 kept in three places.
    section = "rope_scaling" if "rope_scaling" in settings else "rope_parameters"
    rope = Settings(settings | settings.section(section))
    rope.choice("partial_rotary_factor", [1], 1)
    kind = rope.choice("rope_type", ["default", "linear", "llama3"], rope.get("type", "default"))
    frequencies = rope.number("rope_theta", 10000.0) ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "linear":
        return frequencies / rope.number("factor")
    if kind == "llama3":
        # Features that turn often within the original context keep their speed, the rest slow down.
        turns = frequencies * rope.number("original_max_position_embeddings") / (2 * np.pi)
        ends = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return frequencies * np.interp(turns, ends, (1 / rope.number("factor"), 1))
    return frequencies


def _llama(settings: Settings, open_weights: Callable[[], _Loader]) -> Model:
    settings.choice("use_sliding_window", [False], False)  # Qwen2's, in only some of its layers.
    width, inner = settings.count("hidden_size"), settings.count("intermediate_size")
    heads = settings.count("num_attention_heads")
    has_window = settings["model_type"] == "mistral" and "sliding_window" in settings
    config = Config(
        heads=heads,
        key_heads=settings.count("num_key_value_heads", heads),
        head_size=settings.count("head_dim", width // heads),
        max_positions=settings.count("max_position_embeddings"),
        norm="rms",
        epsilon=settings.number("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[settings.choice("hidden_act", _ACTIVATIONS, "silu")],
        gated=True,
        window=settings.count("sliding_window") if has_window else None,
    )
    _require_multiple("num_attention_heads", heads, "num_key_value_heads", config.key_heads)
    frequencies = _rope_frequencies(settings, config.head_size)
    queries, keys = heads * config.head_size, config.key_heads * config.head_size
    weights = open_weights()

    def layer(name: str) -> Layer:
        def linear(part: str, inputs: int, **outputs: int) -> Linear:
            return weights.linear(inputs, {f"{name}.{part}.{k}": n for k, n in outputs.items()})

        return Layer(
            attention_norm=weights.norm(f"{name}.input_layernorm", width),
            qkv=linear("self_attn", width, q_proj=queries, k_proj=keys, v_proj=keys),
            attention_out=linear("self_attn", queries, o_proj=width),
            mlp_norm=weights.norm(f"{name}.post_attention_layernorm", width),
            mlp_in=linear("mlp", width, gate_proj=inner, up_proj=inner),
            mlp_out=linear("mlp", inner, down_proj=width),
        )

    embedding = weights.table("embed_tokens", settings.count("vocab_size"), width)
    return Model(
        config,
        embedding,
        layers=[*map(layer, weights.layer_names("layers", settings.count("num_hidden_layers")))],
        final_norm=weights.norm("norm", width),
        head=weights.head(embedding, settings.get("tie_word_embeddings", False)),
        rope_frequencies=jnp.asarray(frequencies, jnp.float32),
    )


_ARCHITECTURES = {"gpt2": _gpt2, "llama": _llama, "mistral": _llama, "qwen2": _llama}


def load(checkpoint: Checkpoint, dtype: DTypeLike | None = None, *, int8: bool = False) -> Model:
    """`dtype` is by default the checkpoint's own on a GPU, and float32 on a CPU."""
    settings = Settings(checkpoint.config)
    build = _ARCHITECTURES[settings.choice("model_type", _ARCHITECTURES, "missing")]
    if "quantization_config" in settings:
        raise InputError(f"{checkpoint.name} is already quantized; load the original with --int8")
    if dtype is None:
        stored = settings.get("dtype", settings.get("torch_dtype", "float32"))
        dtype = "float32" if jax.default_backend() == "cpu" else stored
    return build(settings, functools.partial(_Loader, checkpoint, dtype, int8))
