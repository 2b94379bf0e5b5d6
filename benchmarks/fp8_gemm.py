"""Times the fp8 GEMM alone, beside cuBLAS's block-scaled one. It needs Hopper, and PyTorch."""

import functools
import importlib
import statistics

import jax
import jax.numpy as jnp

import jaxkern as jk
from harness import timing, trial
from models.llama_loss import random_normal

SHAPES = (16384, 2048, 16384), (16384, 8192, 2048), (8192, 4096, 28672)
_linear = functools.partial(jk.linear, fp8=True)


def _weight_grad(x: jax.Array, grad: jax.Array) -> jax.Array:
    weight = jnp.zeros((x.shape[1], grad.shape[1]), x.dtype)
    (result,) = jax.vjp(functools.partial(_linear, x), weight)[1](grad)
    return jnp.asarray(result)


def our_ms(rows: int, depth: int, columns: int, has_weight: bool) -> tuple[float, float]:
    """Of the GEMM, and of the whole call, which quantizes both operands."""
    shapes = (rows, depth) if has_weight else (depth, rows), (depth, columns)
    arrays = [random_normal(jax.random.key(i), x, 1.0) for i, x in enumerate(shapes)]
    program = trial.compile_program(_linear if has_weight else _weight_grad, arrays)
    (kernels,) = timing.median_runs({"": (program, arrays)}).values()
    return max(kernel.ms for kernel in kernels), timing.total_ms(kernels)


def cublas_ms(rows: int, depth: int, columns: int, has_weight: bool) -> float:
    """By CUDA's events, around the second of two launches."""
    torch = importlib.import_module("torch")
    a, b = (
        (torch.randn(size, depth, device="cuda") * 150).clamp(-448, 448).to(torch.float8_e4m3fn)
        for size in (rows, columns)
    )
    ones = functools.partial(torch.ones, device="cuda")
    of_b = ones(columns // 128, depth // 128).T if has_weight else ones(depth // 128, columns)
    arguments = a, b.T, ones(depth // 128, rows).T, of_b
    times = []
    for _ in range(timing.REPEATS):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in events:
            torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)
            event.record()
        torch.cuda.synchronize()
        times.append(float(events[0].elapsed_time(events[1])))
    return statistics.median(times)


def main() -> None:
    card = jax.devices()[0].device_kind
    print(f"| {card}, TFLOP/s | Scales of `b` | jaxkern | cuBLAS | Speed | With quantizing |")
    print("| --- | --- | --- | --- | --- | --- |")
    for has_weight, scales in ((True, "128 x 128"), (False, "1 x 128")):
        for m, k, n in SHAPES:
            times = *our_ms(m, k, n, has_weight), cublas_ms(m, k, n, has_weight)
            ours, whole, theirs = (2 * m * k * n / ms / 1e9 for ms in times)
            figures = f"{ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x | {whole:,.0f}"
            print(f"| {m:,} x {k:,} x {n:,} | {scales} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
