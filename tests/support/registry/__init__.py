"""One entry for each public operation, and the cases that the shared suites take from them."""

import importlib
import pkgutil

from registry import families

ENTRIES = [
    entry
    for module in pkgutil.iter_modules(families.__path__)
    for entry in importlib.import_module(f"{families.__name__}.{module.name}").ENTRIES
]
ROWS = [row for entry in ENTRIES for row in entry.contract]
EXPORTS = {name: case for entry in ENTRIES for name, case in entry.exports.items()}
CALLS = {call.name: call for entry in ENTRIES for call in entry.sanitizer}
