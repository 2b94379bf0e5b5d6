"""Puts a checkpoint's tensors on the device, as the parts of a `Model`."""

import re
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jaxkern as jk
from serving import InputError, blaming
from serving.checkpoint import Tensors
from serving.model import Linear, Matrix, Norm
from serving.schemes import Scheme

# The tensors of the model itself, which heads for other tasks are not.
_OWN = re.compile(r"(h|layers|norm|lm_head)\.")
# Older checkpoints also store masks and frequencies, which follow from the config.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_QUANTIZED = (".qweight", ".weight_packed", ".weight_scale_inv", "_proj_blocks")


def _side_by_side(parts: Sequence[Matrix]) -> Matrix | None:
    """One matrix with the columns of all, or None if their quantization differs."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len({jax.tree.structure(part) for part in parts}) > 1:
        return None
    if not isinstance(first, jk.QuantizedWeight):
        return jnp.concatenate(parts, axis=1)
    if first.format == "fp8" and any(part.shape[1] % 128 for part in parts[:-1]):
        return None
    if not all(np.array_equal(part.order, first.order) for part in parts):
        return None
    # The columns are the second axis of every leaf but the order of the rows.
    return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1) if x[0].ndim > 1 else x[0], *parts)


class Weights:
    """Each matrix is imported or quantized as it arrives, to keep the peak low."""

    def __init__(
        self, tensors: Tensors, dtype: DTypeLike, scheme: Scheme | None, quantize: str | None
    ) -> None:
        self.tensors, self.dtype, self.scheme, self.quantize = tensors, dtype, scheme, quantize
        for name in sorted(name for name in tensors.unread if name.endswith(_QUANTIZED)):
            if scheme is None:
                raise InputError(
                    f"{name} is quantized, but config.json has no quantization_config; "
                    "quantize_config.json, quant_config.json and compression_config are not read"
                )
            if name.startswith(("embed_tokens.", "wte.")):
                raise InputError(f"unsupported quantization: {name} is a quantized embedding")

    def floats(self, name: str, *shape: int) -> jax.Array:
        return jnp.asarray(self.tensors.read(name, *shape), self.dtype)

    def vector(self, name: str, width: int) -> jax.Array:
        return jnp.asarray(self.tensors.read(name, width), jnp.float32)

    def norm(self, name: str, width: int, *, biased: bool = False) -> Norm:
        scale = self.vector(f"{name}.weight", width)
        return Norm(scale, self.vector(f"{name}.bias", width) if biased else None)

    def rounded(self, matrix: Matrix) -> Matrix:
        return jk.quantize(matrix, format=self.quantize) if self.quantize else matrix

    def packed(self, prefix: str) -> Collection[str]:
        """The endings of a quantized matrix's tensors. One in floats has none."""
        if self.scheme is None or prefix + self.scheme.required[0] not in self.tensors:
            return ()
        present = [ending for ending in self.scheme.optional if prefix + ending in self.tensors]
        return dict.fromkeys([*self.scheme.required, *present])

    def imported(self, name: str, tensors: dict[str, ArrayLike], *shape: int) -> Matrix:
        with blaming(f"cannot import {name}"):
            matrix = self.scheme.importer(**tensors, **dict(self.scheme.options), dtype=self.dtype)
        if matrix.shape != shape:
            raise InputError(f"{name} unpacks to {matrix.shape}, but config.json implies {shape}")
        return matrix

    def matrix(self, name: str, inputs: int, outputs: int, *, conv1d: bool = False) -> Matrix:
        """As it is published. PyTorch stores floats transposed, except in GPT-2's `Conv1D`."""
        if endings := self.packed(f"{name}."):
            tensors = {ending: self.tensors.raw(f"{name}.{ending}") for ending in endings}
            return self.imported(name, tensors, inputs, outputs)
        if conv1d:
            return self.floats(f"{name}.weight", inputs, outputs)
        return self.floats(f"{name}.weight", outputs, inputs).T

    def bias(self, name: str, outputs: int, biased: bool) -> jax.Array | None:
        if biased:
            return self.floats(f"{name}.bias", outputs)
        # Some GPTQ packers give every layer a bias of zeros.
        is_spare = self.packed(f"{name}.") and f"{name}.bias" in self.tensors
        if is_spare and self.tensors.read(f"{name}.bias", outputs).any():
            raise InputError(f"the weights hold {name}.bias, which config.json does not call for")
        return None

    def linear(
        self, inputs: int, outputs: dict[str, int], *, biased: bool = False, conv1d: bool = False
    ) -> Linear:
        """Linear layers on one input, side by side if possible, so that one GEMM does them all."""
        parts = [self.matrix(name, inputs, n, conv1d=conv1d) for name, n in outputs.items()]
        biases = [self.bias(name, n, biased) for name, n in outputs.items()]
        if (whole := _side_by_side(parts)) is None:
            return Linear(tuple(parts), tuple(biases) if biased else None)
        return Linear(self.rounded(whole), jnp.concatenate(biases) if biased else None)

    def experts(self, names: Sequence[str], inputs: int, outputs: int) -> Matrix:
        """Stacks linear layers. Imported together, they get one layout even if `g_idx` differs."""
        endings = self.packed(f"{names[0]}.")
        for name in names:
            is_packed = bool(self.packed(f"{name}."))
            if is_packed != bool(endings) and (is_packed or f"{name}.weight" in self.tensors):
                raise InputError(
                    f"unsupported quantization: only one of {names[0]} and {name} is quantized"
                )
        if endings:
            stacks = {x: [self.tensors.raw(f"{name}.{x}") for name in names] for x in endings}
            with blaming(f"cannot stack {names[0]} with the other experts"):
                tensors = {ending: np.stack(stack) for ending, stack in stacks.items()}
            if "weight_shape" in tensors:
                tensors["weight_shape"] = tensors["weight_shape"][0]
            matrix = self.imported(names[0], tensors, len(names), inputs, outputs)
        else:
            stack = [self.tensors.read(f"{name}.weight", outputs, inputs) for name in names]
            matrix = self.rounded(jnp.asarray(np.stack(stack), self.dtype).mT)
        for name in names:
            self.bias(name, outputs, biased=False)
        return matrix

    def layer_names(self, prefix: str, layers: int) -> list[str]:
        if any(name.startswith(f"{prefix}.{layers}.") for name in self.tensors.unread):
            raise InputError(f"config.json has {layers} layers, but the weights have more")
        return [f"{prefix}.{index}" for index in range(layers)]

    def head(self, embedding: jax.Array, tied: bool) -> Linear | None:
        """None if it is the embedding. A stored head that differs wins, as in transformers."""
        if tied and not self.packed("lm_head."):
            name = "lm_head.weight"
            if name not in self.tensors or (self.floats(name, *embedding.shape) == embedding).all():
                return None
        return self.linear(embedding.shape[1], {"lm_head": len(embedding)})

    def require_all_read(self) -> None:
        for name in sorted(self.tensors.unread):
            if _OWN.match(name) and not name.endswith(_DERIVED):
                raise InputError(f"the weights hold {name}, which config.json does not call for")
