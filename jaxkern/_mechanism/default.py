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

    It holds for this thread, and is part of `jax.jit`'s cache key. A call keeps the choice that it
    was traced with, also for a derivative that is taken later.

    Args:
        implementation: `"xla"` runs the references, which forward mode (`jax.jvp`, `jax.jacfwd`,
            `jax.linearize`) needs. `"cuda"` runs the kernels or raises. None undoes an enclosing
            default.
    """
    with _default(checked(implementation)):
        yield
