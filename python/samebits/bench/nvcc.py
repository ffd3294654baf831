"""Builds CUDA C++ into a library for ctypes, with NVIDIA's nvcc wheel or else the nvcc on PATH."""

import ctypes
import importlib.metadata
import shutil
import subprocess
import tempfile
from pathlib import Path


def _command() -> list[str]:
    for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        root = wheel.locate_file("nvidia/cu13")
        return [f"{root}/bin/nvcc", f"-L{root}/lib"]
    if path := shutil.which("nvcc"):
        return [path]
    raise RuntimeError("there is no nvcc: install samebits[bench], or a CUDA toolkit")


def load(source: Path, *options: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{source.stem}.so")
        flags = "-std=c++20", "--shared", "--compiler-options=-fPIC", *options
        done = subprocess.run([*_command(), *flags, source, "-o", library], capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"nvcc failed on {source.name}: {done.stderr}")
        return ctypes.CDLL(str(library))
