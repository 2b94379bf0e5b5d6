"""Imports and includes point one way, and no family reaches into another."""

import ast
import graphlib
import importlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OPS = "jaxkern._ops"
FAMILIES = {x.parent.name for x in (ROOT / "jaxkern/_ops").glob("*/__init__.py")} - {"common"}
# Shared modules, which import nothing but each other.
BASE = ("_mechanism", "_extension", "_jax_internals", "_jax_version", "_numerics", "_plugins")
SHARED_FOLDERS = {"common", "sm80", "sm90", "ffi"}
# The layouts of a quantized weight and of a KV cache, and who else reads them.
FORMATS = {
    "gemm": {"quantization/quantization.h", "quantization/buffers.h"},
    "attention": {"kv_cache/caches.h", "kv_cache/buffers.h", "kv_cache/cached_rows.cuh"},
}

pytestmark = pytest.mark.host


def imports_of(source, package):
    """Each import from jaxkern as one dotted path, wherever in the file it stands."""
    paths = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [x.name for x in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            paths += [f"{module}.{x.name}" for x in node.names]
    return [x for x in paths if x.split(".")[0] == "jaxkern"]


def package_imports():
    for path in sorted((ROOT / "jaxkern").rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for target in imports_of(path.read_text(), ".".join(parts[:-1])):
            yield ".".join(parts), target


def is_within(path, *packages):
    return any(f"{path}.".startswith(f"{package}.") for package in packages)


def family_of(path):
    return next((x for x in FAMILIES if is_within(path, f"{OPS}.{x}")), None)


def may_import(module, target):
    base = [f"jaxkern.{x}" for x in BASE]
    if is_within(module, *base):
        return is_within(target, *base)
    if is_within(module, f"{OPS}.common"):
        return is_within(target, *base, f"{OPS}.common")
    if (family := family_of(target)) is None:
        return not is_within(module, OPS) or is_within(target, *base, f"{OPS}.common")
    exports = importlib.import_module(f"{OPS}.{family}").__all__
    return family == family_of(module) or target.removeprefix(f"{OPS}.{family}.") in exports


def may_include(file, header):
    """Both are paths under cc/."""
    own, other = file.split("/")[0], header.split("/")[0]
    return file == "module.cc" or other in {own, *SHARED_FOLDERS} or header in FORMATS.get(own, ())


def includes():
    sources = (ROOT / "cc").resolve()
    for path in sorted(x for x in sources.rglob("*") if x.suffix in (".h", ".cuh", ".cc", ".cu")):
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE):
            found = [x.resolve() for x in (path.parent / name, sources / name) if x.is_file()]
            if found:
                yield tuple(x.relative_to(sources).as_posix() for x in (path, found[0]))


def test_imports_point_one_way():
    pairs = list(package_imports())
    assert {family_of(module) for module, _ in pairs} > FAMILIES
    assert [pair for pair in pairs if not may_import(*pair)] == []


def test_families_form_no_cycle():
    graph = graphlib.TopologicalSorter()
    for module, target in package_imports():
        user, used = family_of(module), family_of(target)
        if user and used and user != used:
            graph.add(user, used)
    order = list(graph.static_order())  # Raises on a cycle, and names it.
    assert order.index("quantization") < order.index("gemm")


def test_includes_point_one_way():
    pairs = list(includes())
    assert {file.split("/")[0] for file, _ in pairs} >= FAMILIES
    assert [pair for pair in pairs if not may_include(*pair)] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("_mechanism.pairing", "from jaxkern._ops.common import arguments"),
        ("_mechanism.pairing", "def f():\n    import jaxkern"),
        ("_ops.common.rows", "from jaxkern._ops.rowwise import softmax"),
        ("_ops.gemm.linear", "from jaxkern._ops.rowwise.norm import layer_norm"),
        ("_ops.gemm.linear", "from jaxkern._ops.rowwise import norm"),
        ("_ops.gemm.linear", "from ..rowwise import norm"),
        ("_ops.gemm.linear", "from jaxkern._ops import rowwise"),
        ("_ops.gemm.linear", "from jaxkern import layer_norm"),
        ("inference", "from jaxkern._ops.gemm.linear import linear"),
    ],
)
def test_a_wrong_import_is_seen(module, source):
    module = f"jaxkern.{module}"
    (target,) = imports_of(source, module.rpartition(".")[0])
    assert not may_import(module, target)


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("common/rows/plan.cc", "rowwise/rowwise.h"),
        ("kv_cache/decode.h", "attention/attention.h"),
        ("loss/cross_entropy.cu", "quantization/quantization.h"),
    ],
)
def test_a_wrong_include_is_seen(file, header):
    assert not may_include(file, header)
