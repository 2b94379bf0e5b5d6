"""The cases that `pytest --sample N` keeps."""

import collections
import math
import zlib


def sample(items, one_in):
    """Ranks by a hash of the id, so that functions over the same cases keep different ones."""
    groups = collections.defaultdict(list)
    for item in items:
        # Or all that is kept of a function could be skipped without a GPU.
        needs_gpu = item.get_closest_marker("gpu") is not None
        groups[item.nodeid.partition("[")[0], needs_gpu].append(item)
    kept = set()
    for cases in groups.values():
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        kept.update(cases[: math.ceil(len(cases) / one_in)])
    return kept
