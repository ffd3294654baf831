"""Blackwell's descriptors and layouts equal CuTe's. CuTe is an oracle for this test alone."""

import importlib.metadata
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
KINDS = {
    "instruction",
    "scaled_instruction",
    "along_rows",
    "down_columns",
    "element",
    "scale",
    "scale_tile",
    "fragment",
}


def test_descriptors_and_layouts_equal_cutes(tmp_path):
    cute = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    cuda = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    folders = f"-I{ROOT}/include", f"-I{ROOT}/src", f"-isystem{cute}", f"-isystem{cuda}", f"-isystem{cuda}/cccl"
    program = tmp_path / "oracle"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", *folders, ROOT / "tests/cpp/cute_oracle.cpp", "-o", program]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr[:4000]

    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    rows = [line.split()[1:] for line in lines if line.startswith("= ")]
    assert {kind for kind, _, _ in rows} == KINDS
    assert [(kind, ours, theirs) for kind, ours, theirs in rows if ours != theirs] == []
