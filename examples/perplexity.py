"""Measures what each format of quantized weights costs a checkpoint in perplexity.

python examples/perplexity.py LICENSE --model openai-community/gpt2
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
import terminal
from serving import InputError
from serving.architectures import load
from serving.cache import Cache
from serving.checkpoint import Checkpoint
from serving.command_line import FORMATS, add_model_arguments, errors_in_one_line
from serving.model import Model, empty_layers, forward, logits, require_vocabulary
from serving.text import Tokenizer

WINDOW = 512
IGNORED = -100


@jax.jit
def summed_loss(model: Model, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    cache = Cache(empty_layers(model, 1, len(tokens)), jnp.zeros(1, jnp.int32))
    hidden, _ = forward(model, cache, tokens[None], jnp.array([len(tokens)]))
    return jk.cross_entropy(logits(model, hidden[0]), labels, ignore_index=IGNORED).sum()


def perplexity(model: Model, tokens: Sequence[int]) -> float:
    """Of every token but the first, in windows that do not overlap."""
    require_vocabulary(model, tokens, "the text")
    count = len(tokens) - 1
    window = min(WINDOW, model.config.max_positions, count)
    padding = (0, -count % window)
    inputs = np.pad(tokens[:-1], padding).reshape(-1, window)
    labels = np.pad(tokens[1:], padding, constant_values=IGNORED).reshape(-1, window)
    losses = (float(summed_loss(model, *pair)) for pair in zip(inputs, labels, strict=True))
    return math.exp(sum(losses) / count)


def compare(options: argparse.Namespace) -> None:
    try:
        text = options.file.read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{options.file} is not UTF-8: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {options.file}: {error.strerror}") from None
    checkpoint = Checkpoint(options.model)
    tokens = Tokenizer(checkpoint).encode(text)
    if len(tokens) < 2:
        raise InputError(f"{options.file} is too short: it must have 2 tokens, got {len(tokens)}")
    print(f"Text       {options.file}, {len(tokens):,} tokens", flush=True)
    original = perplexity(load(checkpoint, options.dtype), tokens)
    print(f"Original   {original:.3f}", flush=True)
    formats = options.quantize
    if formats is None:
        is_quantized = checkpoint.json("config.json").get("quantization_config") is not None
        formats = [] if is_quantized else FORMATS
    for name in formats:
        quantized = perplexity(load(checkpoint, options.dtype, quantize=name), tokens)
        print(f"{name:<10} {quantized:.3f}, {quantized / original - 1:+.2%}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    terminal.replace_what_cannot_be_encoded()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="UTF-8 text")
    add_model_arguments(parser)
    parser.add_argument(
        "--quantize",
        action="append",
        choices=FORMATS,
        help="may be repeated; default: all, or none for a quantized checkpoint",
    )
    with errors_in_one_line():
        compare(parser.parse_args(argv))


if __name__ == "__main__":
    main()
