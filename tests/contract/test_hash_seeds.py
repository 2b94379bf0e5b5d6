"""A call lowers to the same program in every process.

If it followed the order of a set, hosts would disagree and the compilation cache would miss.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxkern import _extension
from registry import EXPORTS

DIGESTS = """
import json, sys, zlib
from lowering import lower
from registry import EXPORTS

texts = {name: lower(x.program(sys.argv[1]), x.arguments()) for name, x in EXPORTS.items()}
print(json.dumps({name: zlib.crc32(text.encode()) for name, text in texts.items()}))
"""


def digests(seed, folder):
    support = str(Path(__file__).parents[1] / "support")
    environment = {"PYTHONHASHSEED": seed, "PYTHONPATH": support, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", DIGESTS, "cuda" if _extension.kernels else "xla"]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | environment))


@pytest.mark.host
def test_programs_do_not_follow_the_hash_seed(tmp_path):
    first = digests("1", tmp_path)
    assert first.keys() == EXPORTS.keys()
    assert digests("2", tmp_path) == first
