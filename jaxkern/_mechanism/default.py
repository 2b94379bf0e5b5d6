"""`default_implementation`: what `implementation=None` stands for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from jaxkern._mechanism.declaration import Implementation

# Each thread has its own value, which is part of the key of JAX's tracing and compilation caches.
_default = jax.make_user_context(default_value=None)


def checked(value: Any) -> Implementation:
    """The value as it is, for a module to store or to hand on."""
    if value is None or (isinstance(value, str) and value in ("cuda", "xla")):
        return value  # type: ignore[return-value]
    raise ValueError(
        f'implementation must be None, "cuda" or "xla", but got {value!r}. '
        "Pass None to run the kernel wherever it can run."
    )


def resolved(value: Any) -> Implementation:
    """For a public function to call once. Rules that JAX traces later must be given the result."""
    return checked(value) or _default.value


@contextlib.contextmanager
def default_implementation(implementation: Implementation) -> Iterator[None]:
    """Makes `implementation=None` mean this value, in every function and Flax module.

    Every function takes the keyword `implementation`. The choice is made when the program is
    lowered for a back end:

    | `implementation` | NVIDIA GPU, a kernel fits | NVIDIA GPU, none fits | Other back ends |
    |---|---|---|---|
    | `None` | kernel | reference, with a `FallbackWarning` | reference |
    | `"cuda"` | kernel | error | error |
    | `"xla"` | reference | reference | reference |

    The error is a `ValueError` if the arguments are the cause, and a `RuntimeError` if the machine
    or the build is. The kernels need compute capability 8.0 (Ampere) or later. Compiling for the
    devices of a `jax.experimental.topologies` description gives the kernels, and needs neither a
    GPU nor a driver.

    The default holds for the current thread, and is part of `jax.jit`'s cache key. An explicit
    `"cuda"` or `"xla"` wins over it. A call keeps the choice that it was traced with, also for a
    derivative that is taken later.

    Args:
        implementation: `"xla"` runs the references, which forward mode (`jax.jvp`, `jax.jacfwd`,
            `jax.linearize`) needs. `"cuda"` runs the kernels or raises. None undoes an enclosing
            default.

    Returns:
        A context manager.

    Example:
        ```python
        x = jnp.arange(4.0)
        with jk.default_implementation("xla"):
            _, tangent = jax.jvp(jk.softmax, (x,), (jnp.ones(4),))
        assert jnp.allclose(tangent, 0, atol=1e-6)  # Softmax ignores a shift.
        ```
    """
    with _default(checked(implementation)):
        yield
