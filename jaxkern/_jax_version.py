"""The supported releases of jax. Importing this refuses an older one, before anything uses it."""

import re

import jax
import jaxlib.version

OLDEST = "0.10.2"
NEWEST_TESTED = "0.12.2"


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


for _name, _version in (("jax", jax.__version__), ("jaxlib", jaxlib.version.__version__)):
    if release(_version) < release(OLDEST):
        raise ImportError(
            f"jaxkern needs {_name} {OLDEST} or later, but found {_version}. Upgrade it with: "
            f'pip install "jax>={OLDEST}" "jaxlib>={OLDEST}", and on a GPU its CUDA plugin too.'
        )
