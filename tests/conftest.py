"""Decides where tests run. With JAXKERN_REQUIRE_GPU=1, kernels that cannot run are a failure."""

import os

# Several test processes share one GPU and the cores, and none of them needs tuned XLA code.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The CPU's older code generator compiles a small program in a quarter of the time.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_gpu_autotune_level=0 --xla_cpu_parallel_codegen_split_count=1"
    " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import gc
import types
import zlib

import jax
import numpy as np
import pytest

from case_sample import sample
from jaxkern import _extension
from jaxkern.__main__ import report

jax.config.update("jax_num_cpu_devices", 8)
if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
    jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")
pytest.register_assert_rewrite("rounding", "attention_trial", "attention_stand_in", "row_trial")


def pytest_addoption(parser):
    text = "run one in N of each test function's cases, at least one, and always the same"
    parser.addoption("--sample", type=int, metavar="N", help=text)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """A process keeps the GPU memory that it once took, so the large tests must share one."""
    return 0 if "not large" not in config.option.markexpr and _extension.local_gpus() else None


def pytest_configure(config):
    config.addinivalue_line("markers", "optimized: compiled for the CPU with LLVM's optimizations")
    config.addinivalue_line("markers", "large: takes about 30 GB of the GPU, so runs best alone")
    config.addinivalue_line("markers", "gpu: needs the kernels, and is skipped without them")
    config.addinivalue_line("markers", "host: runs on the CPU even where there is a GPU")
    config.addinivalue_line("markers", "random(cases): draws that many cases from its seed")
    config.addinivalue_line("filterwarnings", "error::jaxkern.FallbackWarning")


def pytest_itemcollected(item):
    if marker := item.get_closest_marker("random"):
        draw = f"{item.path.name} {item.originalname} {item.callspec.params['seed']}"
        item.user_properties.append(("random", (draw, *marker.args)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if one_in := config.option.sample:
        kept = sample(items, one_in)
        config.hook.pytest_deselected(items=[x for x in items if x not in kept])
        items[:] = [x for x in items if x in kept]


def pytest_collection_finish():
    # Tracing makes many short-lived objects, and each full collection walks all of JAX's caches.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Other GPUs than Hopper refuse the fp8 kernels, which tests of every kind reach."""
    try:
        return (yield)
    except Exception as error:
        is_other_gpu = getattr(jax.devices()[0], "compute_capability", "9.0") != "9.0"
        if is_other_gpu and "the fp8 kernels need a GPU" in str(error):
            pytest.skip("the fp8 kernels need Hopper")
        raise


def pytest_terminal_summary(terminalreporter):
    """Counts a case once, though attention's run on each path."""
    counts = {}
    for outcome in ("passed", "failed"):
        reports = terminalreporter.getreports(outcome)
        counts[outcome] = dict(
            y for x in reports for key, y in x.user_properties if key == "random"
        )
    if ran := counts["passed"] | counts["failed"]:
        total, failed = sum(ran.values()), len(counts["failed"])
        terminalreporter.write_line(
            f"{total} random cases from {len(ran)} seeds, of which {failed} failed"
        )


# Last, so that a test's two paths are neighbours and can share their expected results.
@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    if "kernel_path" in metafunc.fixturenames and (gpus := _extension.local_gpus()):
        has_wgmma = gpus[0].compute_capability == "9.0"
        both = has_wgmma and os.environ.get("JAXKERN_PORTABLE") != "1"
        paths = ["hopper", "portable"] if both else ["portable"]
        metafunc.parametrize("kernel_path", paths, indirect=True)


@pytest.fixture
def kernel_path(request, monkeypatch):
    """Runs a test on each family of kernels that the GPU has, or once without one.

    The test must compile its own programs, or without graphs: one may replay the other path.
    """
    if getattr(request, "param", None) == "portable":
        monkeypatch.setenv("JAXKERN_PORTABLE", "1")


@pytest.fixture
def torch():
    """A fixture, since the import takes seconds, which every worker would spend collecting."""
    module = pytest.importorskip("torch")
    module.set_num_threads(1)  # The other workers use the other cores.
    module.manual_seed(0)
    return module


@pytest.fixture
def implementation(request):
    """`"cuda"` where the kernels run, so that no test passes on the reference; else None."""
    gpus = _extension.local_gpus()
    if gpus and _extension.obstacle(gpus) is None:
        return None if request.node.get_closest_marker("host") else "cuda"
    if os.environ.get("JAXKERN_REQUIRE_GPU") == "1":
        pytest.fail(f"JAXKERN_REQUIRE_GPU=1, but:\n{report()}", pytrace=False)
    return None


@pytest.fixture(autouse=True)
def _placement(request, implementation):
    if implementation is None and request.node.get_closest_marker("gpu"):
        pytest.skip("needs the kernels and a GPU that runs them")
    if implementation is None:
        # This also keeps the suite off a GPU that the kernels do not support.
        with jax.default_device(jax.devices("cpu")[0]):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def quick_compiles(request, implementation):
    """Halves the time to compile for the CPU, which is nearly all that a small program takes."""
    is_quick = implementation is None and not request.node.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def extension(monkeypatch):
    """The extension, or a stand-in that is enough to lower for CUDA, and no GPU in sight."""
    if _extension.kernels is None:
        stand_in = types.SimpleNamespace(
            architectures="sm_80 sm_90 sm_90a compute_80 compute_90",
            cuda_version=13000,
            driver_version=lambda: 0,
            load_kernels=lambda device: None,
            attention_workspace=lambda **problem: (
                1 + zlib.crc32(repr(sorted(problem.items())).encode()) % 9973
            ),
            decode_workspace=lambda *sizes: int(np.dot(sizes, (17, 13, 11, 7, 5, 3, 1))),
            column_sums_workspace=lambda *sizes: int(np.dot(sizes, (13, 3, 1))),
            gemm_workspace=lambda entries, groups: 20 * entries * groups + 60,
            sort_workspace=lambda *sizes: int(np.dot(sizes, (5, 3, 1))),
            row_workspace=lambda rows, width: 3 * rows + width,
            norm_backward_workspace=lambda *sizes: int(np.dot(sizes, (7, 5, 3, 1))),
            strided_softmax_workspace=lambda *sizes: int(np.dot(sizes, (5, 3, 1))),
        )
        monkeypatch.setattr(_extension, "kernels", stand_in)
    monkeypatch.setattr(_extension, "local_gpus", lambda: ())
    return _extension.kernels
