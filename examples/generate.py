"""Streams text from a GPT-2 or Llama-family checkpoint, with continuous batching.

python examples/generate.py                   # SmolLM2 continues three prompts
python examples/generate.py --chat "Why is the sky blue?" --int8 --fp8-cache --top-p 0.9
python examples/generate.py --model openai-community/gpt2 "The history of" "In 1969, NASA"
python examples/generate.py --quantize int4
"""

import argparse
import math
import re
import sys
import time
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
import terminal
from serving import InputError
from serving.architectures import load
from serving.cache import PagePool
from serving.checkpoint import Checkpoint
from serving.command_line import FORMATS, add_model_arguments, errors_in_one_line
from serving.display import Display
from serving.engine import Engine, Request, Sampling
from serving.model import Model
from serving.text import TextStream, Tokenizer

PROMPTS = [
    "Once upon a time",
    "The three largest planets of the solar system are",
    "A graphics card has thousands of cores, and yet most programs that run on it are limited by",
]


def mebibytes(arrays: Any) -> str:
    return f"{sum(array.nbytes for array in jax.tree.leaves(arrays)) / 2**20:,.1f} MiB"


def precision(model: Model) -> str:
    leaves = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, jk.QuantizedWeight))
    formats = {leaf.format for leaf in leaves if isinstance(leaf, jk.QuantizedWeight)}
    return f"{model.embedding.dtype}" + "".join(f" with {name} matrices" for name in formats)


def speed(tokens: int, seconds: float) -> str:
    return f"{tokens:,} tokens in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s"


def kernels(program: jax.stages.Compiled) -> str:
    names = sorted(set(re.findall(r'custom_call_target="jaxkern_(\w+)"', program.as_text())))
    return f"CUDA kernels ({', '.join(names)})" if names else "the plain-JAX reference"


def make_requests(
    model: Model, prompts: Sequence[Sequence[int]], options: argparse.Namespace
) -> list[Request]:
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.min_p)
    requests = []
    for index, prompt in enumerate(prompts):
        name, fits = f"prompt {index + 1}", model.config.max_positions - len(prompt)
        if len(prompt) == 0:
            raise InputError(f"{name} is empty")
        if options.tokens > fits:
            raise InputError(
                f"{name} is too long: its {len(prompt):,} tokens and {options.tokens:,} new ones "
                f"exceed the model's {model.config.max_positions:,} positions; shorten it"
                + (f", or pass --tokens {fits}" if fits > 0 else "")
            )
        # A text follows from its prompt and not from its place, but a repeated prompt gets another.
        key = options.seed, zlib.crc32(repr(prompt).encode(), prompts[:index].count(prompt))
        requests.append(Request(name, prompt, options.tokens, sampling, key))
    return requests


def make_engine(
    model: Model,
    requests: Sequence[Request],
    stop_tokens: Sequence[int],
    options: argparse.Namespace,
) -> Engine:
    capacities = sorted(request.capacity for request in requests)[-options.batch :]
    enough = sum(math.ceil(capacity / options.page_size) for capacity in capacities)
    return Engine(
        model,
        PagePool(options.pages or enough, options.page_size),
        batch=len(capacities),
        budget=min(options.budget, sum(len(request.prompt) for request in requests)),
        stop_tokens=stop_tokens,
        cache_dtype=jnp.float8_e4m3fn if options.fp8_cache else None,
        longest=capacities[-1],
    )


def stream(engine: Engine, texts: dict[Request, TextStream], display: Display) -> None:
    """Shows the texts, and then how fast they came."""
    start = prefilled = time.perf_counter()
    while engine.is_busy:
        is_prefilling = any(request.cached < len(request.prompt) for request in texts)
        ended, new = {request for request in texts if request.is_finished}, engine.step()
        prefilled = time.perf_counter() if is_prefilling else prefilled
        pieces = {request: texts[request].add(token) for request, token in new.items()}
        display.add([None if request in ended else pieces.get(request, "") for request in texts])
    display.finish()
    read, written = sum(len(x.prompt) for x in texts), sum(len(x.generated) for x in texts)
    print(f"\nPrompts    {speed(read, prefilled - start)}")
    print(f"Generated  {speed(written, time.perf_counter() - start)}")


def generate(options: argparse.Namespace) -> None:
    checkpoint = Checkpoint(options.model)
    model = load(checkpoint, options.dtype, quantize=options.quantize)
    tokenizer = Tokenizer(checkpoint)
    encode = tokenizer.encode_chat if options.chat else tokenizer.encode
    requests = make_requests(model, [encode(prompt) for prompt in options.prompts], options)
    print(f"Model      {options.model}, {precision(model)}, {mebibytes(model)}", flush=True)

    engine = make_engine(model, requests, checkpoint.stop_tokens(), options)
    keys, device = engine.layers[0][0], jax.devices()[0].device_kind
    pages = f"{len(keys):,} pages of {options.page_size}"
    print(f"Cache      {pages}, {keys.dtype}, {mebibytes(engine.layers)}")
    print(f"Device     {device}, with {kernels(engine.programs[min(engine.programs)])}", flush=True)

    beginnings, refusals = {}, []
    for request, prompt in zip(requests, options.prompts, strict=True):
        try:
            engine.submit(request)
            beginnings[request] = f"{prompt}\n\n" if options.chat else prompt
        except InputError as error:
            refusals.append(str(error))
    if beginnings:
        texts = {request: TextStream(tokenizer, request.prompt) for request in beginnings}
        stream(engine, texts, Display(list(beginnings.values())))
    if refusals:
        raise InputError("; ".join(refusals))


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
    either = parser.add_mutually_exclusive_group().add_argument
    either("--quantize", choices=FORMATS, help="round the matrices while loading them")
    either("--int8", dest="quantize", action="store_const", const="int8", help="--quantize int8")
    add("--fp8-cache", action="store_true", help="keep keys and values in 8 bits")
    add("--page-size", type=int, default=16, help="tokens in a page; default: %(default)s")
    add("--pages", type=int, help="in the cache; default: enough for a full batch")
    add("--batch", type=int, default=32, help="prompts that run at once; default: %(default)s")
    add("--budget", type=int, default=512, help="tokens in a step; default: %(default)s")
    add("--chat", action="store_true", help="treat each prompt as a user's message")
    add("--tokens", type=int, default=64, help="at most, for each prompt; default: %(default)s")
    add("--temperature", type=float, default=0.7, help="0 is greedy; default: %(default)s")
    add("--top-k", type=int, default=0, help="keep this many of the likeliest tokens; default: all")
    add("--top-p", type=float, default=1.0, help="keep those with this much probability in all")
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
        ("--pages", options.pages, 1, math.inf),
        ("--batch", options.batch, 1, math.inf),
        ("--budget", options.budget, 1, math.inf),
        ("--top-k", options.top_k, 0, 2**31 - 1),
        ("--top-p", options.top_p, 0, 1),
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
