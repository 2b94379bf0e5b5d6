"""benchmarks/merge.py."""

import json

import pytest

import merge
import report

KEPT = {
    "gpu": "NVIDIA H100 80GB HBM3",
    "versions": {"jax": "1", "peer": "2"},
    "suites": {"a": [1], "b": [2]},
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "measured").mkdir()
    (folder / "h100.json").write_text(json.dumps(KEPT))
    return folder


def merged(folder, *options, **changes):
    """Every results file afterwards, by name."""
    (run := folder.parent / "run.json").write_text(json.dumps(KEPT | changes))
    merge.main([str(run), *(options or ["--results", str(folder)])])
    return {path.stem: json.loads(path.read_text()) for path in folder.iterdir()}


def test_merging_replaces_only_the_suites_of_the_run(folder):
    files = merged(folder, versions={"jax": "1"}, suites={"b": [3], "c": [4]})
    assert files == {"h100": KEPT | {"suites": {"a": [1], "b": [3], "c": [4]}}}


@pytest.mark.parametrize(
    ("gpu", "name"),
    [("NVIDIA H200", "h200"), ("NVIDIA A100-SXM4-80GB", "a100"), ("NVIDIA H100 PCIe", "h100-pcie")],
)
def test_another_gpu_takes_its_suites_into_a_file_of_its_own(folder, gpu, name):
    new = {"gpu": gpu, "versions": {"jax": "3"}, "suites": {"b": [3]}}
    assert merged(folder, **new) == {"h100": KEPT | {"suites": {"a": [1]}}, name: new}
    assert merged(folder, **new | {"suites": {"c": [4]}})[name]["suites"] == {"b": [3], "c": [4]}
    assert merged(folder, suites={"b": [2], "c": [5]}).keys() == {"h100"}


def test_a_run_of_other_versions_is_merged_as_the_error_advises(folder):
    new = KEPT | {"versions": {"jax": "3"}, "suites": {"b": [3]}}
    with pytest.raises(SystemExit, match=r"jax is 3 .* merge that copy"):
        merged(folder, **new)
    (copy := folder / "newer.json").write_text(json.dumps(new))
    merge.main([str(copy), "--results", str(folder)])
    assert report.load_runs(folder) == {"a": KEPT | {"suites": {"a": [1]}}, "b": new}


def test_a_named_file_changes_alone_and_takes_no_other_gpu(folder):
    (into := folder / "mine.json").write_text(json.dumps(KEPT | {"suites": {}}))
    assert merged(folder, "--into", str(into)) == {"h100": KEPT, "mine": KEPT}
    with pytest.raises(SystemExit, match="GPU is other"):
        merged(folder, "--into", str(into), gpu="other")


def test_unchecked_values_are_refused(folder):
    with pytest.raises(SystemExit, match="--no-oracle"):
        merged(folder, unchecked=True)
