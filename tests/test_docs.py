"""The snippets in the README and the docs run as written, each page's as one program."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
# Its snippets are signatures.
REFERENCE = ROOT / "docs/api.md"


def snippets(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


PAGES = [ROOT / "README.md", *sorted(x for x in ROOT.glob("docs/*.md") if x != REFERENCE)]


@pytest.mark.parametrize("page", [x for x in PAGES if snippets(x)], ids=lambda page: page.name)
def test_snippets_run(quick_compiles, page):
    # A page may set a mesh for good, which must not reach the next test.
    with jax.set_mesh(None):
        exec("\n".join(snippets(page)), {})


def test_guides_have_snippets():
    guides = ("flax", "inference", "migration", "quantization", "ring-attention", "sharding")
    assert [name for name in guides if not snippets(ROOT / f"docs/{name}.md")] == []
