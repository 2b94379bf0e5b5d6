"""The attention of other libraries."""

import functools
import importlib.util
from types import ModuleType
from typing import Any

import jax

from harness import pytorch
from harness.case import Function

PEER_CALLS = {
    "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    "XLA": functools.partial(jax.nn.dot_product_attention, implementation="xla"),
}


def flash_attention_3(head_size: int) -> ModuleType | None:
    """Its module, if it is installed. The wheel is built for one head size."""
    if head_size == 128 and importlib.util.find_spec("flash_attn3_jax"):
        return importlib.import_module("flash_attn3_jax")
    return None


def _heads_first(function: Function, *tensors: Any, **options: Any) -> Any:
    """PyTorch takes `[batch, heads, length, size]`, with any strides."""
    return function(*(x.transpose(1, 2) for x in tensors), **options).transpose(1, 2)


def flash_attention_2(*, is_causal: bool) -> dict[str, pytorch.Contender]:
    """The copy in PyTorch."""

    def attend(*tensors: Any) -> Any:
        nn = importlib.import_module("torch.nn")
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
            function = nn.functional.scaled_dot_product_attention
            return _heads_first(function, *tensors, is_causal=is_causal)

    return pytorch.if_installed("FA2", attend)


def flex_attention(rule: Function) -> dict[str, pytorch.Contender]:
    """Compiled, and with a block mask from the first call, which is not timed."""

    @functools.cache
    def prepare(length: int, device: Any) -> Function:
        flex = importlib.import_module("torch.nn.attention.flex_attention")
        mask = flex.create_block_mask(rule, None, None, length, length, device=device)
        compiled = importlib.import_module("torch").compile(flex.flex_attention, dynamic=False)
        return functools.partial(compiled, block_mask=mask)

    def attend(query: Any, key: Any, value: Any, *_: Any) -> Any:
        return _heads_first(prepare(query.shape[1], query.device), query, key, value)

    return pytorch.if_installed("FlexAttention", attend)
