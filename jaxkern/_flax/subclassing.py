"""Lets a subclass of a Flax module add options and still run Flax's own methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def extends(original: Callable[..., Any]) -> Callable[[_Method], _Method]:
    """Shows the original's arguments, and its own keywords, on a method that passes the rest on.

    Flax's transformations read signatures, and the arguments differ between its releases.
    """

    def decorate(method: _Method) -> _Method:
        signature = inspect.signature(original)
        own = inspect.signature(method).parameters
        keywords = {name: x for name, x in own.items() if x.kind is _KEYWORD}
        parameters = list((dict(signature.parameters) | keywords).values())
        method.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return method

    return decorate


class _Rebound:
    """Reads as a module does, but for its `attention_fn`."""

    def __init__(self, module: Any, attention_fn: Callable[..., Any]) -> None:
        self._module, self.attention_fn = module, attention_fn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def with_attention_options(module: Any, **options: Any) -> Any:
    """The `self` for Flax's `__call__`, whose `attention_fn` then gets the options that are set.

    Binding them at construction would outlast a change of the attribute, and would make equal
    modules compare unequal, which recompiles.
    """
    options = {name: value for name, value in options.items() if value}
    if not options:
        return module
    function = module.attention_fn
    try:
        inspect.signature(function).bind_partial(**options)
    except TypeError:
        names = " and ".join(options)
        raise TypeError(
            f"The module hands {names} to its attention_fn, but got {function!r}, which has no "
            f"such keyword. Add it there, or leave {names} unset."
        ) from None
    return _Rebound(module, functools.partial(function, **options))
