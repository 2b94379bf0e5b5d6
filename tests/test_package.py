"""Importing the package, and `python -m jaxkern`."""

import os
import subprocess
import sys
import types

import jax
import pytest

import jaxkern as jk
from jaxkern import __main__ as command
from jaxkern import _extension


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
    assert declared == set(_extension.kernels.handlers())


def test_command_says_whether_kernels_run(tmp_path, implementation):
    text = python("-m", "jaxkern", cwd=tmp_path)
    assert jk.__version__ in text
    assert jax.__version__ in text
    assert ("will run here" if implementation else "will not run here") in text


@pytest.mark.parametrize(
    ("capability", "driver", "plugins", "expected"),
    [
        ("9.0", 13000, ["plugin"], "The kernels will run here"),
        ("8.0", 13000, ["plugin"], "The kernels will run here"),
        ("10.0", 13000, ["plugin"], "The kernels will run here"),
        ("7.5", 13000, ["plugin"], "8.0 or later, but Some GPU has 7.5. Use an Ampere GPU"),
        ("9.0", 11040, ["plugin"], "only CUDA 11.4. Update the driver"),
        (None, 0, [], "no NVIDIA driver"),
        (None, 13000, [], 'no CUDA plugin. Install it with: pip install "jax[cuda13]"'),
        (None, 12080, [], 'no CUDA plugin. Install it with: pip install "jax[cuda12]"'),
        (None, 13000, ["plugin"], "found no GPU. Check nvidia-smi"),
    ],
)
def test_report_gives_cause_and_fix(extension, monkeypatch, capability, driver, plugins, expected):
    gpu = types.SimpleNamespace(compute_capability=capability, device_kind="Some GPU")
    monkeypatch.setattr(_extension, "local_gpus", lambda: [gpu] if capability else [])
    monkeypatch.setattr(extension, "driver_version", lambda: driver)
    monkeypatch.setattr(command, "_cuda_plugins", lambda: plugins)
    monkeypatch.setattr(command.shutil, "which", lambda _: None)
    assert expected in command.report()
    assert extension.architectures in command.report()


@pytest.mark.parametrize(
    ("error", "expected"),
    [(ModuleNotFoundError(), "JAXKERN_CUDA=OFF"), (ImportError("bad symbol"), "bad symbol")],
)
def test_extension_that_does_not_load(monkeypatch, error, expected):
    def fail(name):
        raise error

    monkeypatch.setattr(_extension, "importlib", types.SimpleNamespace(import_module=fail))
    kernels, failure = _extension._load()
    assert kernels is None
    monkeypatch.setattr(_extension, "kernels", None)
    monkeypatch.setattr(_extension, "load_failure", failure)
    assert expected in command.report()
