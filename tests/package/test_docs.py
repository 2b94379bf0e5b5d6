"""The manual: examples run as written, links lead somewhere, and figures are measured."""

import ast
import collections
import functools
import inspect
import itertools
import re
import shutil
import textwrap
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import report

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
MODULES = {"": jk} | {f"{x}.": getattr(jk, x) for x in ("inference", "interleaved", "linen", "nnx")}
ALIASES = {"inference.linear", "inference.mlp"}
PUBLIC = [
    prefix + name
    for prefix, module in MODULES.items()
    for name in module.__all__
    if prefix + name not in ALIASES
]


def read(page):
    return page.read_text(encoding="utf-8")


def label(page):
    return page.relative_to(ROOT).as_posix()


def snippets(text):
    blocks = re.findall(r"^( *)```python\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(code) for _, code in blocks]


def run(text, **names):
    # A mesh or a warning filter that a snippet sets must not reach the next test.
    with jax.set_mesh(None), warnings.catch_warnings():
        exec("\n".join(snippets(text)), names)
    return names


def find(name):
    return functools.reduce(getattr, name.split("."), jk)


@functools.cache
def constants():
    """The docstrings that follow assignments, which only the source has."""
    found = {}
    for path in Path(jk.__file__).parent.rglob("*.py"):
        for node, after in itertools.pairwise(ast.parse(read(path)).body):
            match node, after:
                case (
                    ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(ast.Name(id=name)),
                    ast.Expr(ast.Constant(str(text))),
                ):
                    found[name] = text
    return found


def section(name, title):
    text = inspect.cleandoc(constants().get(name) or find(name).__doc__)
    match = re.search(rf"^{title}:\n((?: .*\n|\n)*)", text + "\n", re.MULTILINE)
    return textwrap.dedent(match[1]) if match else ""


def arguments(name):
    """Those that jaxkern defines: a Flax module inherits the rest."""
    value = find(name)
    if name in constants() or value is jk.FallbackWarning:
        return set()
    own = set(inspect.signature(value).parameters)
    if name.startswith(("linen.", "nnx.")) and inspect.isclass(value):
        return own - set(inspect.signature(value.__bases__[0]).parameters)
    return own


def test_the_reference_has_each_public_name_once():
    text = "".join(map(read, DOCS.glob("reference/*.md")))
    assert sorted(re.findall(r"^::: jaxkern\.(.*)", text, re.MULTILINE)) == sorted(PUBLIC)


def test_an_alias_is_the_documented_function():
    assert all(find(name) is find(name.split(".")[-1]) for name in ALIASES)


DOCUMENTED = [name for name in PUBLIC if not inspect.ismodule(find(name))]


@pytest.mark.parametrize("name", [x for x in DOCUMENTED if arguments(x)])
def test_docstring_describes_each_argument(name):
    described = re.findall(r"^\**(\w+)(?: \(.*?\))?:", section(name, "Args"), re.MULTILINE)
    assert arguments(name) - set(described) == set()


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_has_an_example_that_runs(name):
    example = section(name, "Example")
    assert name.split(".")[-1] in "".join(snippets(example))
    run(example, jax=jax, jnp=jnp, jk=jk)


@pytest.mark.parametrize("page", [x for x in PAGES if snippets(read(x))], ids=label)
def test_snippets_run(page):
    run(read(page))


def test_guides_have_snippets():
    assert [x.name for x in DOCS.glob("guide/*.md") if not snippets(read(x))] == ["install.md"]


@pytest.mark.parametrize("groups", [2, 4, 12])
def test_from_deepspeed_reads_the_scales_that_deepspeed_uses(groups):
    page = run(read(DOCS / "guide/migration.md"))
    weight = np.random.default_rng(0).normal(size=(12, 8)) * np.arange(1, 13)[:, None]
    # The whole weight's scales, then those of each half, poured into three columns.
    parts = [np.abs(x).reshape(groups, -1).max(1) / 127 for x in (weight, *np.split(weight, 2))]
    step = parts[0].repeat(12 // groups)[:, None]
    values, scales = np.int8(np.round(weight / step)), np.float32(parts).reshape(groups, 3)
    converted = page["from_deepspeed"](values, scales, np.float32)
    np.testing.assert_allclose(jk.dequantize(converted).T, values * step, rtol=1e-6)


def test_the_mask_recipes_show_what_they_say():
    page = run(read(DOCS / "guide/current-models.md"))

    def drawn(recipe, *arguments):
        mask = jax.jit(lambda: page[recipe](*arguments).to_dense())()
        return [" ".join("".join(".x"[x] for x in row) for row in y[0]) for y in mask.tolist()]

    assert drawn("prefix_lm", jnp.array([0, 2]), 3) == ["x.. xx. xxx", "xx. xx. xxx"]
    ids = jnp.array([[1, 1, 1, 1, 2, 2]]), jnp.array([[0, 1, 1, 0, 1, 1]])
    assert drawn("documents_with_images", *ids) == ["x..... xxx... xxx... xxxx.. ....xx ....xx"]
    assert drawn("block_causal_video", 2, 2) == ["xx.. xx.. xxxx xxxx"]
    rows = drawn("neighbourhood", 4, 5, 3)[0].split()
    assert rows[0] == "xxx..xxx..xxx......."
    assert rows[2 * 5 + 2] == "......xxx..xxx..xxx."
    assert {row.count("x") for row in rows} == {9}


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r"^::: (.*)", prose(page), re.MULTILINE))


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{label(page)}: {path}#{anchor}")
    assert broken == []


def test_named_files_exist():
    """A path may leave out leading folders."""
    folders = (".ci", ".github", "benchmarks", "cc", "docs", "examples", "jaxkern", "tests")
    tree = [f"/{label(x)}{'/' * x.is_dir()}" for top in folders for x in (ROOT / top).rglob("*")]
    tree += [f"/{top}/" for top in folders]
    source = r"(?<=[` ])[\w./]*\w\.(?:py|pyi|cc|cu|cuh|h|yml)\b|(?<=`)[\w./]+/(?=`)"
    named = {(label(page), path) for page in PAGES for path in re.findall(source, read(page))}
    assert {x for x in named if not any(path.endswith(f"/{x[1]}") for path in tree)} == set()


def test_the_readme_lists_every_guide():
    readme = prose(ROOT / "README.md")
    assert [x.name for x in DOCS.glob("guide/*.md") if f"({label(x)})" not in readme] == []


def test_each_table_and_chart_stands_once():
    blocks = (x for page in PAGES for x in re.findall(r"<!-- (\w+) ([\w-]+) -->", prose(page)))
    counts = collections.Counter(block for block in blocks if block[0] != "machine")
    assert set(counts.values()) == {1}, counts


def test_tables_hold_what_was_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(report.chart, "save", lambda *_: None)
    copies = {x: shutil.copy(x, tmp_path / f"{i}.md") for i, x in enumerate(PAGES)}
    report.main(["--page", *map(str, copies.values())])
    stale = [label(page) for page, copy in copies.items() if read(copy) != read(page)]
    assert stale == [], "run benchmarks/report.py"
