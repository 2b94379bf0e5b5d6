"""Streams text from a GPT-2 or Llama-family checkpoint, for a batch of prompts.

python examples/generate.py                   # SmolLM2 continues three prompts
python examples/generate.py --chat "Why is the sky blue?" --int8 --page-size 16
python examples/generate.py --model openai-community/gpt2 "The history of" "In 1969, NASA"
"""

import argparse
import math
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax

import terminal
from serving.architectures import load
from serving.checkpoint import Checkpoint
from serving.command_line import add_model_arguments, errors_in_one_line
from serving.decoding import STOPPED, Generation, Sampling
from serving.display import Display
from serving.text import TextStream, Tokenizer

PROMPTS = [
    "Once upon a time",
    "The three largest planets of the solar system are",
    "A graphics card has thousands of cores, and yet most programs that run on it are limited by",
]


def mebibytes(arrays: Any) -> str:
    return f"{sum(array.nbytes for array in jax.tree.leaves(arrays)) / 2**20:,.1f} MiB"


def speed(tokens: int, seconds: float) -> str:
    return f"{tokens:,} tokens in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s"


def kernels(program: jax.stages.Compiled) -> str:
    names = sorted(set(re.findall(r'custom_call_target="jaxkern_(\w+)"', program.as_text())))
    return f"CUDA kernels ({', '.join(names)})" if names else "the plain-JAX reference"


def stream(generation: Generation, texts: Sequence[TextStream], display: Display) -> int:
    """Shows the texts, and counts their tokens."""
    count = 0
    for step in generation.tokens():
        pairs = zip(texts, step.tolist(), strict=True)
        display.add([None if token == STOPPED else text.add(token) for text, token in pairs])
        count += int((step != STOPPED).sum())
    display.finish()
    return count


def generate(options: argparse.Namespace) -> None:
    checkpoint = Checkpoint(options.model)
    model = load(checkpoint, options.dtype, int8=options.int8)
    tokenizer = Tokenizer(checkpoint)
    encode = tokenizer.encode_chat if options.chat else tokenizer.encode
    prompts = [encode(prompt) for prompt in options.prompts]
    weights = f"{model.embedding.dtype}{' with int8 matrices' if options.int8 else ''}"
    print(f"Model      {options.model}, {weights}, {mebibytes(model)}", flush=True)

    generation = Generation(
        model,
        prompts,
        options.tokens,
        sampling=Sampling(options.temperature, options.min_p, options.seed),
        stop_tokens=checkpoint.stop_tokens(),
        page_size=options.page_size,
    )
    layout = f"pages of {options.page_size}" if options.page_size else "contiguous"
    print(f"Cache      {layout}, {mebibytes(generation.cache.layers)}")
    print(f"Device     {jax.devices()[0].device_kind}, with {kernels(generation.step)}", flush=True)

    start = time.perf_counter()
    generation.read_prompts()
    prefilled = time.perf_counter()
    display = Display([f"{prompt}\n\n" if options.chat else prompt for prompt in options.prompts])
    count = stream(generation, [TextStream(tokenizer, prompt) for prompt in prompts], display)
    end = time.perf_counter()
    print(f"\nPrompts    {speed(sum(map(len, prompts)), prefilled - start)}")
    print(f"Generated  {speed(count, end - prefilled)}")


def decoded(prompt: str) -> str:
    """Python keeps the bytes that the locale cannot decode as surrogates."""
    try:
        return prompt.encode(errors="surrogateescape").decode()
    except UnicodeError:
        sys.exit(f"error: the prompt is not UTF-8: {prompt!a}")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompts", nargs="*", type=decoded, default=PROMPTS, metavar="PROMPT")
    add_model_arguments(parser)
    add("--int8", action="store_true", help="quantize the matrices while loading them")
    add("--page-size", type=int, help="keep the cache in pages of this many tokens")
    add("--chat", action="store_true", help="treat each prompt as a user's message")
    add("--tokens", type=int, default=64, help="at most, for each prompt; default: %(default)s")
    add("--temperature", type=float, default=0.7, help="0 is greedy; default: %(default)s")
    add(
        "--min-p",
        type=float,
        default=0.1,
        help="skip tokens with less than this share of the top probability; default: %(default)s",
    )
    add("--seed", type=int, default=0, help="of the sampling")
    options = parser.parse_args(argv)
    for flag, value, low, high in [
        ("--tokens", options.tokens, 1, math.inf),
        ("--page-size", options.page_size, 1, math.inf),
        ("--temperature", options.temperature, 0, math.inf),
        ("--min-p", options.min_p, 0, 1),
        ("--seed", options.seed, 0, 2**32 - 1),
    ]:
        if value is not None and not low <= value <= high:
            rule = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            sys.exit(f"error: {flag} must be {rule}, got {value}")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    terminal.replace_what_cannot_be_encoded()
    with errors_in_one_line():
        generate(parse_arguments(argv))


if __name__ == "__main__":
    main()
