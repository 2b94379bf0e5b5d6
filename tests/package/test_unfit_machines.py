"""What a user is told when the driver, the GPU, JAX's plugin or jax itself does not fit."""

import importlib.metadata
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
import pytest

import jaxkern as jk
from host_program import CC, needs_linux, run_on_host
from jaxkern import _extension, _jax_internals, _jax_version, _plugins
from jaxkern.__main__ import report
from lowering import custom_calls, lower

ROOT = Path(__file__).parents[2]
OLDEST = _jax_version.OLDEST

pytestmark = pytest.mark.host


def install_plugins(monkeypatch, plugins):
    def version(name, real=importlib.metadata.version):
        if not name.startswith("jax-cuda"):
            return real(name)
        if name not in plugins:
            raise importlib.metadata.PackageNotFoundError(name)
        return plugins[name]

    monkeypatch.setattr(importlib.metadata, "version", version)


def python(code, folder):
    """Without that variable, the plugin does not load on a machine that has no driver."""
    environment = os.environ | {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def machine(extension, monkeypatch):
    def set_up(capability, driver, toolkit=13000, plugin=13):
        gpu = types.SimpleNamespace(
            compute_capability=capability, device_kind="Some GPU", local_hardware_id=0
        )
        monkeypatch.setattr(extension, "load_kernels", lambda device: None)
        monkeypatch.setattr(_extension, "local_gpus", lambda: [gpu] if capability else [])
        monkeypatch.setattr(extension, "driver_version", lambda: driver)
        monkeypatch.setattr(extension, "cuda_version", toolkit)
        monkeypatch.setattr(_plugins.shutil, "which", lambda _: None)
        install_plugins(monkeypatch, {f"jax-cuda{plugin}-plugin": OLDEST} if plugin else {})

    return set_up


@pytest.mark.parametrize(
    ("capability", "driver", "toolkit"),
    [
        ("8.0", 13000, 13000),
        ("9.0", 13000, 13020),
        ("9.0", 13000, 12080),
        ("8.9", 12040, 12080),
        ("10.0", 12080, 12080),
        ("12.0", 13000, 12090),
    ],
)
def test_a_fit_machine(machine, extension, capability, driver, toolkit):
    machine(capability, driver, toolkit)
    assert report().endswith("The kernels will run here.")
    assert extension.architectures in report()
    assert custom_calls(lower(jk.softmax, jnp.ones(8))) == ["jaxkern_softmax_forward"]
    with pytest.raises(RuntimeError, match=r"another back end\. Put its arrays on the GPU"):
        jk.softmax(jnp.ones(8), implementation="cuda")


def old_driver(needed, found, fix):
    return f"CUDA {needed} or later, but the driver supports only CUDA {found}. {fix}."


UPDATE = "Update the driver"
UPDATE_OR_REBUILD = "Update the driver, or rebuild jaxkern with nvcc 12.8 on PATH"


@pytest.mark.parametrize(
    ("capability", "driver", "toolkit", "expected"),
    [
        ("7.5", 13000, 13000, "8.0 or later, but Some GPU has 7.5. Use an Ampere GPU"),
        ("9.0", 12040, 13000, old_driver("13.0", "12.4", UPDATE_OR_REBUILD)),
        ("9.0", 12020, 13000, old_driver("13.0", "12.2", UPDATE)),
        ("9.0", 12020, 12080, old_driver("12.4", "12.2", UPDATE)),
        ("10.0", 13000, 13020, old_driver("13.2", "13.0", UPDATE_OR_REBUILD)),
        ("12.0", 12070, 12080, old_driver("12.8", "12.7", UPDATE)),
    ],
)
def test_an_unfit_gpu_or_driver_gets_the_reference(machine, capability, driver, toolkit, expected):
    machine(capability, driver, toolkit)
    assert report().count("\n- ") == 1
    assert expected in report()
    with pytest.warns(jk.FallbackWarning) as warned:
        assert custom_calls(lower(jax.grad(lambda x: jk.rms_norm(x)[0]), jnp.ones(8))) == []
    assert [expected in str(x.message) for x in warned] == [True]


@pytest.mark.parametrize(
    ("driver", "plugin", "expected"),
    [
        (0, None, "no NVIDIA driver was found"),
        (13000, None, 'no CUDA plugin. Install it with: pip install "jax[cuda13]"'),
        (12080, None, 'no CUDA plugin. Install it with: pip install "jax[cuda12]"'),
        (12080, 13, 'jax-cuda13-pjrt && pip install "jax[cuda12]"'),
        (12080, 13, old_driver("13.0", "12.8", UPDATE_OR_REBUILD)),
        (11080, 12, "only CUDA 11, too old for JAX. Update the driver"),
        (13000, 12, "found no GPU. Check nvidia-smi"),
        (13000, 13, "found no GPU. Check nvidia-smi"),
    ],
)
def test_jax_has_no_gpu(machine, driver, plugin, expected):
    machine(None, driver, plugin=plugin)
    assert expected in report()
    with pytest.raises(RuntimeError) as raised:
        jk.softmax(jnp.ones(8), implementation="cuda")
    assert expected in str(raised.value)
    np.testing.assert_array_equal(jk.softmax(jnp.ones(8)), 1 / 8)


@pytest.mark.parametrize(
    ("error", "plugin", "expected"),
    [
        (ModuleNotFoundError(), OLDEST, "JAXKERN_CUDA=OFF"),
        (ImportError("bad symbol"), OLDEST, "(bad symbol). Rebuild jaxkern"),
        (None, "0.9.2", 'plugin is 0.9.2. Upgrade it with: pip install "jax[cuda12]"'),
    ],
)
def test_the_kernels_are_not_registered(machine, monkeypatch, error, plugin, expected):
    def import_module(name):
        if error:
            raise error
        return types.SimpleNamespace(handlers=lambda: pytest.fail("registered the handlers"))

    machine("9.0", 13000)
    install_plugins(monkeypatch, {"jax-cuda12-plugin": plugin})
    monkeypatch.setattr(_extension, "importlib", types.SimpleNamespace(import_module=import_module))
    kernels, failure = _extension._load()
    monkeypatch.setattr(_extension, "kernels", kernels)
    monkeypatch.setattr(_extension, "load_failure", failure)
    assert expected in report()
    with pytest.warns(jk.FallbackWarning) as warned:
        assert custom_calls(lower(jk.softmax, jnp.ones(8))) == []
    assert [expected in str(x.message) for x in warned] == [True]


def test_a_plugin_that_refuses_the_handlers(machine, monkeypatch):
    def refuse(name, handler, platform):
        raise jax.errors.JaxRuntimeError("the handler's API version (0.3) is incompatible.")

    machine("9.0", 13000)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    monkeypatch.setattr(_extension, "_handlers", {"jaxkern_softmax_forward": None})
    monkeypatch.setattr(_extension, "_register", _extension._register.__wrapped__)
    expected = "version of XLA's FFI that they were built for. Upgrade jaxkern"
    assert report().count("\n- ") == 1
    assert expected in report()
    with pytest.warns(jk.FallbackWarning) as warned:
        assert custom_calls(lower(jax.grad(lambda x: jk.rms_norm(x)[0]), jnp.ones(8))) == []
    assert [expected in str(x.message) for x in warned] == [True]


# A handler that answers XLA's question for its metadata with the FFI version 0.MINOR.
OLD_HANDLER = """
import ctypes, sys, types, warnings
import jax

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def handler(frame):
    extension = ctypes.cast(frame[1], ctypes.POINTER(ctypes.c_void_p))
    version = ctypes.cast(extension[3], ctypes.POINTER(ctypes.c_int))
    version[6], version[7] = 0, MINOR

sys.modules["jaxkern._kernels"] = types.SimpleNamespace(
    handlers=lambda: {"jaxkern_softmax_forward": jax.ffi.pycapsule(handler)},
    driver_version=lambda: 13000,
    cuda_version=13000,
    row_workspace=lambda rows, width: 0,
)
import jaxkern as jk

x = jax.numpy.ones(4)
with warnings.catch_warnings(record=True) as warned:
    jax.jit(jk.softmax).trace(x).lower(lowering_platforms=("cuda",))
print(*(x.message for x in warned), jk.softmax(x, implementation=None if warned else "xla"))
"""


@pytest.mark.skipif(not _plugins.installed(), reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize(("minor", "is_dropped"), [(0, True), (3, False)])
def test_the_real_plugin_starts_beside_old_handlers(tmp_path, minor, is_dropped):
    done = python(OLD_HANDLER.replace("MINOR", str(minor)), tmp_path)
    assert done.stdout.count("refused the kernels") == is_dropped
    assert "[0.25 0.25 0.25 0.25]" in done.stdout
    assert "Jax plugin configuration error" not in done.stderr


@pytest.mark.parametrize(("local", "driver"), [(None, 0), (None, 12020), ("7.5", 12020)])
def test_the_gpus_of_a_topology_do_not_run_on_this_driver(machine, monkeypatch, local, driver):
    machine(local, driver)
    h100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="H100")
    monkeypatch.setattr(_jax_internals, "lowering_devices", lambda ctx: [h100])
    assert custom_calls(lower(jk.softmax, jnp.ones(8))) == ["jaxkern_softmax_forward"]
    h100.compute_capability = "7.0"
    with pytest.warns(jk.FallbackWarning, match="H100 has 7.0"):
        lower(jk.softmax, jnp.ones(8))


TOPOLOGY = """
import jax, jaxkern as jk
from jax.experimental import topologies

config = 'gpu_device_info { cuda_compute_capability { major: 9 } } platform_name: "CUDA"'
devices = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices
mesh, spec = jax.sharding.Mesh(devices, "data"), jax.P("data")
x = jax.ShapeDtypeStruct((2, 8), "float32", sharding=jax.NamedSharding(mesh, spec))
for f in jk.softmax, jax.shard_map(jk.softmax, mesh=mesh, in_specs=spec, out_specs=spec):
    print("jaxkern_softmax_forward" in jax.jit(f).lower(x).as_text())
"""


@pytest.mark.skipif(
    not (_plugins.installed() and _extension.kernels), reason="needs the plugin and the kernels"
)
def test_a_real_topology_gets_the_kernel(tmp_path):
    assert python(TOPOLOGY, tmp_path).stdout.split() == ["True", "True"]


@pytest.mark.parametrize("package", [jax, jaxlib.version], ids=["jax", "jaxlib"])
@pytest.mark.parametrize("version", ["0.4.38", "0.9.2", "0.10.1.dev20260101"])
def test_an_old_jax_is_refused_before_it_is_used(monkeypatch, package, version):
    monkeypatch.setattr(package, "__version__", version)
    monkeypatch.delattr(jk, "_jax_version")
    monkeypatch.delitem(sys.modules, "jaxkern._jax_version")
    with pytest.raises(ImportError, match=f'found {version}.*pip install "jax>={OLDEST}"'):
        runpy.run_path(jk.__file__)


def test_a_jax_without_a_private_name_is_refused(monkeypatch):
    monkeypatch.delattr("jax._src.core.get_axis_env")
    with pytest.raises(ImportError, match=r'does not work with jax.*axis_env.*pip install "jax=='):
        runpy.run_path(_jax_internals.__file__)


def test_the_oldest_jax_is_the_one_required_and_built_against():
    text = (ROOT / "pyproject.toml").read_text()
    assert f'"jax>={OLDEST}"' in text
    assert f'"jaxlib=={OLDEST}"' in text


LAUNCH_ERRORS = """
#include <iostream>
#include "common/runtime.h"

int main() {
  for (auto status : {cudaErrorInsufficientDriver, cudaErrorUnsupportedPtxVersion,
                      cudaErrorNoKernelImageForDevice, cudaErrorInvalidValue}) {
    try {
      jaxkern::check(status, "launch");
    } catch (const std::exception& error) {
      std::cout << error.what() << "\\n";
    }
  }
}
"""


@needs_linux
def test_a_launch_from_an_exported_program_names_the_fix(tmp_path):
    (tmp_path / "main.cc").write_text(LAUNCH_ERRORS)
    sources = [tmp_path / "main.cc", CC / "common" / "runtime.cc"]
    driver, ptx, gpu, other = run_on_host(sources, tmp_path).splitlines()
    assert UPDATE in driver
    assert UPDATE in ptx
    assert "8.0 (Ampere) or later" in gpu
    assert other == "CUDA could not launch: invalid argument"
