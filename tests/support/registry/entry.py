"""All that the shared suites know of one public operation."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from registry.contract_row import Row
from registry.export_case import Export
from registry.kernel_call import Call


@dataclasses.dataclass(frozen=True)
class Entry:
    operation: Callable
    contract: Sequence[Row] = ()
    """Run under each transformation, and over eight devices."""
    exports: Mapping[str, Export] = dataclasses.field(default_factory=dict)
    """By the artifact's name. Together they use every buffer and attribute."""
    sanitizer: Sequence[Call] = ()
    """Together they reach every variant of the kernels."""
    built_from: Sequence[Callable] = ()
    """For an operation without kernels of its own: those whose cases cover what it launches."""
