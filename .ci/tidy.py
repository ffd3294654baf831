"""Runs clang-tidy on all C++: what the given build folder compiles, the examples, and the kernels."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from samebits import runtime

ROOT = Path(__file__).resolve().parent.parent
CUDA = importlib.metadata.distribution("nvidia-cuda-crt").locate_file("nvidia/cu13")
FLAGS = ["-std=c++20", f"-I{ROOT}/include", f"-I{ROOT}/src", f"-isystem{CUDA}/include"]
DEVICE_FLAGS = [
    *("-xcuda", "--cuda-device-only", f"--cuda-path={CUDA}"),
    *("-nocudalib", "-Wno-unknown-cuda-version", "-DSAMEBITS_BOUNDED_WAITS"),
]


def built(folder: str) -> list[list[str]]:
    """Our sources among those that the build compiles."""
    files = {entry["file"] for entry in json.loads(Path(folder, "compile_commands.json").read_text())}
    ours = [ROOT / part for part in ("src", "python", "tests", "bench")]
    return [[file, f"-p={folder}"] for file in sorted(files) if any(map(Path(file).is_relative_to, ours))]


def examples() -> list[list[str]]:
    return [[str(file), "--", *FLAGS] for file in ROOT.glob("examples/**/*.cpp")]


def kernels(scratch: Path) -> list[list[str]]:
    """Most checks see a template only once it is instantiated, so each header gets a source that does that."""
    sources: dict[str, str] = {}
    arch_of: dict[str, str] = {}  # a header is read for the first architecture that uses it
    for arch in "sm_90a", "sm_80", "sm_103a":
        for index, kernel in enumerate(runtime.representative_kernels(arch)):
            if arch_of.setdefault(kernel.header, arch) == arch:
                sources.setdefault(kernel.header, f'#include "{kernel.header}"\n')
                sources[kernel.header] += f"auto* kernel_{index} = {kernel.expression};  // NOLINT\n"
    commands = []
    for header, text in sources.items():
        file = scratch / f"{header.replace('/', '_')}.cu"
        file.write_text(text)
        commands.append([str(file), "--", *FLAGS, *DEVICE_FLAGS, f"--cuda-gpu-arch={arch_of[header]}"])
    return commands


def passes(arguments: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", f"--header-filter=^{ROOT}/[a-z]"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, kernels(Path(scratch)) + built(sys.argv[1]) + examples()))
    print(f"clang-tidy: {results.count(False)} of {len(results)} sources have findings")
    sys.exit(not all(results))
