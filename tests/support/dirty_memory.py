"""Runs a function with its kernels' results and workspaces on top of a chosen byte."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from lowering import custom_calls


def compile_over_dirt(function, arguments, compiler_options):
    """A function from a byte to the results, on the host. The arguments are on the device."""
    ffi_call, dirt = jax.ffi.ffi_call, np.zeros(8, np.uint8)

    def filled(result):
        # A callback reads the byte at run time, so one program serves them all.
        bytes_now = jax.pure_callback(dirt.copy, jax.ShapeDtypeStruct(dirt.shape, dirt.dtype))
        return jnp.full(result.shape, bytes_now.view(result.dtype)[0])

    def over_dirt(name, results, input_output_aliases):
        """Each fresh result takes over one more operand, which the handler does not know."""

        def call(*operands, **attributes):
            fresh = [i for i in range(len(results)) if i not in input_output_aliases.values()]
            aliases = input_output_aliases | dict(enumerate(fresh, start=len(operands)))
            return ffi_call(name, results, input_output_aliases=aliases)(
                *operands, *(filled(results[i]) for i in fresh), **attributes
            )

        return call

    with mock.patch.object(jax.ffi, "ffi_call", side_effect=over_dirt) as patched:
        lowered = jax.jit(lambda *xs: function(*xs)).lower(*arguments)
    assert patched.called == bool(custom_calls(lowered.as_text()))
    program = lowered.compile(compiler_options)

    def run(byte):
        dirt[:] = byte
        return jax.device_get(program(*arguments))

    return run
