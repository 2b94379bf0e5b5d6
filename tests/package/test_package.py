"""Importing the package, and `python -m jaxkern`."""

import os
import subprocess
import sys

import jax
import pytest

import jaxkern as jk
from jaxkern import _extension
from lowering import NEVER_EXPORTED


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_import_starts_no_back_end_and_loads_no_flax(tmp_path):
    # Starting a back end would fail on this platform name.
    code = "import sys, jaxkern; jaxkern.export_checks(); print('flax' in sys.modules)"
    assert python("-c", code, cwd=tmp_path, JAX_PLATFORMS="nonesuch") == "False\n"


def test_unknown_attribute():
    with pytest.raises(AttributeError, match="no attribute 'flash'"):
        _ = jk.flash


def test_every_custom_call_has_a_handler():
    if _extension.kernels is None:
        pytest.skip("built without CUDA")
    declared = {check.is_custom_call() for check in jk.export_checks()}
    assert declared | NEVER_EXPORTED == set(_extension.kernels.handlers())


def test_command_says_whether_kernels_run(tmp_path, implementation):
    text = python("-m", "jaxkern", cwd=tmp_path)
    assert jk.__version__ in text
    assert jax.__version__ in text
    assert ("will run here" if implementation else "will not run here") in text
