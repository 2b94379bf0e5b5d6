"""Runs a function of PyTorch tensors as a contender, on the same buffers as the others."""

import dataclasses
import importlib
import importlib.util

import jax
import jax.numpy as jnp

from harness.case import Case, Function
from harness.results import TRAINING


@dataclasses.dataclass(frozen=True)
class Contender:
    """Marks a function that takes a case's inputs as tensors, and gives one tensor."""

    function: Function


def if_installed(name: str, function: Function) -> dict[str, Contender]:
    return {name: Contender(function)} if importlib.util.find_spec("torch") else {}


class Program(jax.stages.Wrapped):
    """One pass of a contender. It is a `Wrapped`, so that JAX's profiler does not trace it."""

    def __init__(self, contender: Contender, case: Case, pass_name: str) -> None:
        self._function = contender.function
        self._inputs = list(case.inputs)
        self._varied = case.differentiated if pass_name == TRAINING else []

    def __call__(self, *arguments: jax.Array) -> list[jax.Array]:
        torch = importlib.import_module("torch")
        tensors = [torch.from_dlpack(array) for array in arguments]
        inputs = dict(zip(self._inputs, tensors, strict=False))
        varied = [inputs[name].requires_grad_() for name in self._varied]
        output = self._function(*inputs.values())
        gradients = torch.autograd.grad(output, varied, tensors[len(inputs) :]) if varied else ()
        results = [tensor.detach().contiguous() for tensor in (output, *gradients)]
        if output.is_cuda:
            torch.cuda.synchronize()  # CUPTI lists only the kernels that have ended.
        return [jnp.from_dlpack(tensor) for tensor in results]
