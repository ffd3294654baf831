"""samebits/scan.cuh under nvcc, with operators of a caller's own. Compiling needs no GPU."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import samebits as sb
from samebits.bench import nvcc
from scan_support import PIECE, random_input
from support import PORTABLE, Guarded, assert_same_bits

ROOT = Path(__file__).resolve().parents[2]
POINTER = ctypes.c_void_p
SCAN = ctypes.CFUNCTYPE(ctypes.c_char_p, *5 * [POINTER], ctypes.c_long)
LENGTHS = (1, 34, PIECE, PIECE + 1, 8 * PIECE, 65 * PIECE + 40)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan_header")
    script = ROOT / "cmake" / "scan_headers.cmake"
    subprocess.run([sys.executable, "-m", "cmake", f"-DSCAN_INCLUDE_DIR={folder}", "-P", script], check=True)
    options = "--expt-relaxed-constexpr", "--Werror=all-warnings", f"-I{ROOT / 'include'}", f"-I{folder}"
    targets = ["compute_80,code=compute_80"] + ["compute_90,code=sm_90"] * (not PORTABLE)
    return nvcc.load(Path(__file__).with_name("scan_header.cu"), *options, *(f"-gencode=arch={t}" for t in targets))


def scan(library, operator, x, out=None, init=None):
    """Each row of `x` is a value. The workspace is poisoned, and must be large enough."""
    function, size = SCAN.in_dll(library, operator), ctypes.c_size_t()
    out = torch.empty_like(x) if out is None else out
    arguments = ctypes.byref(size), x.data_ptr(), out.data_ptr(), None if init is None else init.data_ptr(), len(x)
    assert function(None, *arguments) is None
    workspace = Guarded((size.value,), torch.int8, "cuda")
    assert function(workspace.tensor.data_ptr(), *arguments) is None
    workspace.assert_guards_intact()
    return out


def test_bad_arguments_are_refused_before_any_cuda_call(library):
    def refusal(workspace=256, size=2**20, x=4096, out=8192, count=100):
        function = SCAN.in_dll(library, "plus")
        return function(workspace, ctypes.byref(ctypes.c_size_t(size)), x, out, None, count).decode()

    assert refusal(count=-1).startswith("count is -1; it must be from 0")
    assert refusal(size=8).startswith("workspace_bytes is 8; it must be")
    assert refusal(workspace=260).startswith("workspace is 260; it must be")
    assert refusal(x=None).startswith("in is 0; it must be")
    assert refusal(out=8193).startswith("out is 8193; it must be")
    assert refusal(out=4100) == "out is 4100; it must equal in, or not overlap it"


@pytest.mark.gpu
@pytest.mark.sanitize
def test_only_neighbours_are_ever_combined(library):
    for length in LENGTHS:
        index = torch.arange(length, dtype=torch.int32, device="cuda")
        zero = torch.zeros_like(index)
        x = torch.stack([index, index + 1, zero], 1)
        assert_same_bits(scan(library, "join", x), torch.stack([zero, index + 1, zero], 1))
        init = torch.tensor([-5, 0, 0], dtype=torch.int32)
        assert_same_bits(scan(library, "join", x, x, init), torch.stack([zero - 5, index, zero], 1))
    assert library.count_strangers() == 0


@pytest.mark.gpu
@pytest.mark.sanitize
def test_a_plus_of_ones_own_has_the_bits_of_the_built_in_sum(library):
    for length in LENGTHS:
        x = random_input((length + 1,))
        assert_same_bits(scan(library, "plus", x.cuda()[1:]), sb.scan(x[1:]))
        assert_same_bits(scan(library, "plus", x.cuda(), init=x[:1]), sb.scan(x, exclusive=True, init=x[:1]))


@pytest.mark.gpu
@pytest.mark.sanitize
def test_values_too_large_for_shared_memory(library):
    for length in LENGTHS:
        x = random_input((length, 8)).argsort(1).int().cuda()
        out = scan(library, "compose", x)
        assert_same_bits(out, torch.cat([x[:1], x[1:].gather(1, out[:-1].long())]))
        assert_same_bits(scan(library, "compose", x, x), out)
