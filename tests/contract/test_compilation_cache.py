"""A second process finds its programs in JAX's persistent compilation cache."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_second_run_hits(implementation, tmp_path):
    def run(hash_seed):
        script = Path(__file__).parents[1] / "support" / "cached_steps.py"
        command = [sys.executable, script, tmp_path, "gpu" if implementation else "cpu"]
        # The order of a set must not reach the program.
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    first, second = run("1"), run("2")
    assert [name for name, step in first.items() if step["hit"]] == []
    assert second == {name: step | {"hit": True} for name, step in first.items()}
    assert first["auto with another option"]["loss"] > first["auto"]["loss"]
