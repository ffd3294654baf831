"""samebits.runtime. Nothing here needs a GPU. tests/cpp/kernel_cache_test.cpp covers a damaged or crowded cache."""

import os
import re
from pathlib import Path

import pytest

import samebits as sb
from samebits import runtime
from support import run_python


def test_info():
    info = runtime.info()
    assert (info.version, info.numerics_version) == (sb.__version__, sb.numerics_version)
    assert info.cache_folder == os.environ["SAMEBITS_CACHE_DIR"]
    assert info.nvrtc.version.startswith("13.")
    assert info.cpu.threads >= 1
    assert bool(info.driver.version) != bool(info.driver.error)


def test_every_operator_has_a_trial_in_the_self_test():
    headers = (Path(__file__).parents[2] / "include" / "samebits").glob("*.h")
    declared = [name for path in headers for name in re.findall(r"^Call (\w+)_call\(", path.read_text(), re.MULTILINE)]
    assert sorted(runtime.self_test_operators()) == sorted(declared)
    with pytest.raises(ValueError, match='no trial for an operator named "gem"'):
        runtime.self_test("gem")


def test_the_nvrtc_wheel_compiles_without_a_toolkit(tmp_path):
    script = """
from samebits import runtime
first, second = (runtime.compile(runtime.quantize_kernels("bfloat16")[0], "sm_90a") for _ in range(2))
print(first.cubin[1:4], first.cubin == second.cubin, first.cached, second.cached, runtime.compile_count())
print(runtime.info().nvrtc.path)
"""
    bare = {"PATH": "", "LD_LIBRARY_PATH": "", "SAMEBITS_NVRTC": "", "SAMEBITS_CACHE_DIR": tmp_path}
    compiles, path = run_python(script, **bare).splitlines()
    assert compiles == "b'ELF' True False True 1"
    assert "nvidia/cu13/lib" in path


def test_without_nvrtc_a_compile_is_unsupported_and_the_cpu_works(tmp_path):
    script = """
import numpy, samebits as sb
print(sb.gemm(*[numpy.ones((1, 3), "float16")] * 2).item())
try:
    sb.runtime.compile(sb.runtime.quantize_kernels("bfloat16")[0], "sm_90a")
except sb.UnsupportedError as error:
    print(error)
"""
    result, message = run_python(script, SAMEBITS_NVRTC=tmp_path / "absent").split(maxsplit=1)
    assert result == "3.0"
    assert "NVRTC" in message


def test_a_compiler_error_is_a_runtime_error_with_the_log():
    kernel = runtime.quantize_kernels("bfloat16")[0]._replace(expression="no_such_kernel")
    with pytest.raises(RuntimeError, match="no_such_kernel") as caught:
        runtime.compile(kernel, "sm_90a")
    assert not isinstance(caught.value, sb.UnsupportedError)


def test_kernel_lists_depend_on_types_and_not_on_lengths():
    gemm = runtime.gemm_kernels((1, 512), (256, 512), "bfloat16")
    assert gemm == runtime.gemm_kernels((4096, 512), (256, 512), "bfloat16")
    for change in ({"out_dtype": "float32"}, {"b_transposed": True}):
        assert set(gemm).isdisjoint(runtime.gemm_kernels((1, 512), (256, 512), "bfloat16", **change))

    short, long = (1, 1, 8, 128), (7, 4096, 8, 128)
    attention = runtime.attention_kernels(short, short, short, "bfloat16")
    assert attention == runtime.attention_kernels(long, long, long, "bfloat16")
    assert attention != runtime.attention_kernels(short, short, short, "bfloat16", out_dtype="float32")
    assert set(runtime.quantize_kernels("float16", measure=False)) < set(runtime.quantize_kernels("float16"))


def test_workspace_sizes():
    assert runtime.gemm_workspace_bytes((64, 64), (64, 64), "bfloat16") == 0
    assert runtime.gemm_workspace_bytes((64, 63), (64, 63), "bfloat16") >= 2 * 64 * 63 * 2
    shape, elements = (2, 4096, 8, 128), 2 * 4096 * 8 * 128
    assert elements <= runtime.attention_workspace_bytes(shape, shape, shape, "float8_e4m3fn") <= elements + 2**26
    assert runtime.quantize_workspace_bytes(shape, "bfloat16") > 0
    assert runtime.quantize_workspace_bytes(shape, "bfloat16", measure=False) == 0
    assert runtime.quantize_workspace_bytes(shape, "bfloat16", format="nvfp4") > 0
    assert runtime.quantize_workspace_bytes(shape, "bfloat16", format="mxfp8", axis=1) == 0


@pytest.mark.parametrize(
    "work",
    [
        "sb.gemm(x, x, out=out)",
        'sb.runtime.compile(kernel, "sm_90a")',
    ],
    ids=["cpu_work", "compile"],
)
def test_long_work_frees_the_gil(tmp_path, work):
    """With so long a switch interval, the other thread runs only if the call gives the GIL up."""
    script = f"""
import threading, numpy, samebits as sb
x = numpy.ones((256, 4096), "float16")
out = sb.gemm(x, x)
kernel = sb.runtime.quantize_kernels("bfloat16")[0]
sys.setswitchinterval(1000)
go, ran = threading.Event(), []
threading.Thread(target=lambda: (go.wait(), ran.append(True))).start()
go.set()
for _ in range(100):
    if not ran:
        {work}
print(ran)
"""
    assert run_python(script, SAMEBITS_CACHE_DIR=tmp_path) == "[True]"
