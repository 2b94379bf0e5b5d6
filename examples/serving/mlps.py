"""Loads the MLP of a layer of the Llama family, which may be a mixture of experts."""

import jax

from serving import InputError
from serving.model import Linear
from serving.settings import Settings, count
from serving.weights import Weights

# A layer's `mlp_in`, `mlp_out` and `router`.
Mlp = tuple[Linear, Linear, Linear | None]


def _count_experts(settings: Settings) -> int:
    # transformers has had both names.
    return count(settings, "num_experts" if "num_experts" in settings else "num_local_experts")


def experts_per_token(settings: Settings) -> int:
    if settings["model_type"] not in ("qwen3_moe", "gpt_oss"):
        return 0
    chosen, experts = count(settings, "num_experts_per_tok"), _count_experts(settings)
    if chosen > experts:
        raise InputError(f"num_experts_per_tok in config.json is {chosen}, of {experts} experts")
    return chosen


def _router(settings: Settings, weights: Weights, name: str, *, biased: bool) -> Linear:
    """It is never rounded while loading: it is small, and an error would change the experts."""
    experts = _count_experts(settings)
    matrix = weights.matrix(name, settings["hidden_size"], experts)
    return Linear(matrix, weights.bias(name, experts, biased))


def _dense(settings: Settings, weights: Weights, name: str) -> Mlp:
    width, inner = settings["hidden_size"], count(settings, "intermediate_size")
    biased = settings["model_type"] == "llama" and settings["mlp_bias"]
    first = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    return (
        weights.linear(width, first, biased=biased),
        weights.linear(inner, {f"{name}.down_proj": width}, biased=biased),
        None,
    )


def _qwen3_moe(settings: Settings, weights: Weights, name: str) -> Mlp:
    width, inner = settings["hidden_size"], count(settings, "moe_intermediate_size")
    experts = [f"{name}.experts.{index}" for index in range(_count_experts(settings))]
    shapes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
    gate, up, down = (
        weights.experts([f"{expert}.{part}" for expert in experts], *shape)
        for part, shape in shapes.items()
    )
    router = _router(settings, weights, f"{name}.gate", biased=False)
    return Linear((gate, up)), Linear(down), router


def _fused_experts(weights: Weights, name: str, experts: int, inputs: int, outputs: int) -> Linear:
    if endings := weights.packed(f"{name}_"):
        tensors = {ending: weights.tensors.raw(f"{name}_{ending}") for ending in endings}
        matrix = weights.imported(name, tensors, experts, inputs, outputs)
    else:
        matrix = weights.floats(name, experts, inputs, outputs)
    return Linear(matrix, weights.floats(f"{name}_bias", experts, outputs))


def _gpt_oss(settings: Settings, weights: Weights, name: str) -> Mlp:
    width, inner = settings["hidden_size"], count(settings, "intermediate_size")
    experts = _count_experts(settings)
    both = _fused_experts(weights, f"{name}.experts.gate_up_proj", experts, width, 2 * inner)
    down = _fused_experts(weights, f"{name}.experts.down_proj", experts, inner, width)
    # The gate's columns alternate with up's. They are the third axis of MXFP4's leaves too.
    gate, up = (jax.tree.map(lambda x, i=i: x[:, :, i::2], both.weight) for i in (0, 1))
    biases = both.bias[:, 0::2], both.bias[:, 1::2]
    return (
        Linear((weights.rounded(gate), weights.rounded(up)), biases),
        Linear(weights.rounded(down.weight), down.bias),
        _router(settings, weights, f"{name}.router", biased=True),
    )


def load_mlp(settings: Settings, weights: Weights, name: str, index: int) -> Mlp:
    if settings["model_type"] == "gpt_oss":
        return _gpt_oss(settings, weights, name)
    is_sparse = (
        settings["model_type"] == "qwen3_moe"
        and index not in settings["mlp_only_layers"]
        and (index + 1) % count(settings, "decoder_sparse_step") == 0
    )
    return (_qwen3_moe if is_sparse else _dense)(settings, weights, name)
