"""The package, installed with only its declared dependencies and far from the checkout, does the main job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import samebits as sb

ROOT = Path(__file__).resolve().parents[2]
MAIN_JOB = """
import importlib.metadata, importlib.util, pathlib, sys
import ml_dtypes, numpy as np, samebits as sb

package = pathlib.Path(sb.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists() and (package / "_core.pyi").exists()
assert importlib.metadata.version("samebits") == sb.__version__
assert importlib.util.find_spec("torch") is None
x = np.full((1, 4, 2, 64), 0.5, ml_dtypes.bfloat16)
assert (sb.gemm(x, x) == 16).all()
assert (sb.attention(x, x, x, causal=True) == 0.5).all()
assert sb.runtime.info().nvrtc.path.startswith(sys.prefix)
assert not sb.runtime.compile(sb.runtime.quantize_kernels("bfloat16")[0], "sm_90a").cached
"""


UV = sys.executable, "-m", "uv"


@pytest.fixture
def run(tmp_path):
    """Runs a command in an empty folder, with nothing that leads back to the checkout."""
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "SAMEBITS_NVRTC")}
    env["SAMEBITS_CACHE_DIR"] = str(tmp_path / "cache")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def install_and_use(run, venv, requirement, *options):
    constraints = ROOT / "constraints.txt"
    run(*UV, "venv", venv, "--python", sys.executable)
    run(*UV, "pip", "install", "--python", venv, "--constraints", constraints, "-b", constraints, requirement, *options)
    run(venv / "bin/python", "-c", MAIN_JOB)
    assert sb.__version__ in run(venv / "bin/samebits", "info")


def test_a_wheel_works_outside_the_checkout(run, tmp_path):
    objects = "--config-setting=build-dir=build/make"  # those of `make package`, if it has run
    run(*UV, "build", ROOT, "--wheel", "--out-dir=.", "--no-build-isolation", "--python", sys.executable, objects)
    install_and_use(run, tmp_path / "venv", *tmp_path.glob("*.whl"))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_works_outside_the_checkout(run, tmp_path):
    """Builds the last commit from nothing, so a file or a build requirement that it lacks shows here."""
    commit = run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    unoptimized = "--config-setting=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    install_and_use(run, tmp_path / "venv", f"samebits @ git+{ROOT.as_uri()}@{commit}", unoptimized)
