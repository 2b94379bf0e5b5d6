"""The attention of other libraries."""

import functools
import importlib.util
from types import ModuleType

import jax

PEER_CALLS = {
    "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    "XLA": functools.partial(jax.nn.dot_product_attention, implementation="xla"),
}


def flash_attention_3(head_size: int) -> ModuleType | None:
    """Its module, if it is installed. The wheel is built for one head size."""
    if head_size == 128 and importlib.util.find_spec("flash_attn3_jax"):
        return importlib.import_module("flash_attn3_jax")
    return None
