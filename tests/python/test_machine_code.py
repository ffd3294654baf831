"""The release build's machine code: no spill in a main loop, and no serialized `wgmma`. No GPU is needed."""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from machine_code import EXPECTED, EXPECTED_ON_BLACKWELL, SPILL, compile_and_find, disassemble, faults, findings
from samebits import runtime


def test_the_precompiled_set(tmp_path):
    """One test for all kernels, so that parallel workers don't each compile them."""
    release = {name: value for name, value in os.environ.items() if name != "SAMEBITS_BOUNDED_WAITS"}
    command = [sys.executable, "-m", "samebits", "precompile", "--arch", "sm_90a", "--out", tmp_path]
    done = subprocess.run(command, env=release, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = sorted(cubin.stem for cubin in tmp_path.glob("*.cubin"))
    assert names == sorted({kernel.name for kernel in runtime.representative_kernels("sm_90a")})
    assert [pattern for pattern in EXPECTED if not any(re.match(pattern, name) for name in names)] == []

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        listings = list(pool.map(disassemble, (tmp_path / f"{name}.cubin" for name in names)))
    found = []
    for name, listing in zip(names, listings, strict=True):
        found += findings(name, listing, (tmp_path / f"{name}.log").read_text())
    assert not found, "\n".join(found)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_blackwells_set(arch, monkeypatch):
    """Every kernel that Hopper lacks. Of a template that Hopper has too, one kernel is enough."""
    monkeypatch.delenv("SAMEBITS_BOUNDED_WAITS", raising=False)
    every, hoppers = map(runtime.representative_kernels, (arch, "sm_90a"))
    unused = [rule for rule in EXPECTED_ON_BLACKWELL if not any(re.match(rule, each.name) for each in every)]
    assert unused == ([] if arch == "sm_103a" else [r"attention_sm100_.*\d_fused_max$"])
    templates = {kernel.expression.partition("<")[0]: kernel for kernel in reversed(every) if kernel in hoppers}
    kernels = [kernel for kernel in every if kernel not in hoppers] + list(templates.values())
    found = compile_and_find(kernels, arch)
    assert not found, "\n".join(found)


# An array with a run-time index lives in local memory, as a spilled register does.
PLANTED = r"""
#define SPILL local[steps & 63] = out[1]; out[2] = local[(int)out[3]];
#define READ_TOO_EARLY out[4] = d[0];
#define WGMMA asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;" \
                           : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(descriptor) : "memory");

extern "C" __global__ void planted(volatile float* out, unsigned long long descriptor, int tiles, int steps) {
  float local[64];
  _Pragma("unroll 1") for (int tile = 0; tile < tiles; ++tile) {
    float d[4] = {};
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      WGMMA BETWEEN_WGMMAS WGMMA
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
      INNER_LOOP
    }
    out[0] = d[0] + d[1] + d[2] + d[3];
    OUTER_LOOP
  }
}
"""  # noqa: E501


def compile_planted(cubin, place, text):
    """Writes the cubin and returns the log. The library compiles only its own sources, so this calls NVRTC."""
    nvrtc, program, size = ctypes.CDLL(runtime.info().nvrtc.path), ctypes.c_void_p(), ctypes.c_size_t()
    macros = dict.fromkeys(("BETWEEN_WGMMAS", "INNER_LOOP", "OUTER_LOOP"), "") | {place: text}
    options = [b"-arch=sm_90a", b"--ptxas-options=-v", b"--no-cache"]
    options += [f"-D{name}={value}".encode() for name, value in macros.items()]

    def result(kind):
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), PLANTED.encode(), b"planted.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log = result("ProgramLog").value.decode()
    assert status == 0, log
    cubin.write_bytes(result("CUBIN").raw)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log


@pytest.mark.parametrize(
    ("place", "text", "expected"),
    [
        ("OUTER_LOOP", "SPILL", set()),
        ("INNER_LOOP", "SPILL", {"spill"}),
        ("BETWEEN_WGMMAS", "READ_TOO_EARLY", {"serialized"}),
    ],
)
def test_a_planted_fault_is_found(place, text, expected, tmp_path):
    log = compile_planted(tmp_path / "planted.cubin", place, text)
    listing = disassemble(tmp_path / "planted.cubin")
    assert bool(SPILL.search(listing)) == (text == "SPILL")
    assert {fault.partition(":")[0] for fault in faults(listing, log)} == expected


# A main loop whose barrier wait retries at the kernel's end, as ptxas lays it out.
OUT_OF_LINE = """
        /*0000*/ STL [R1], R2 ;
.L_x_0:
        /*0010*/ @!P0 BRA `(.L_x_2) ;
.L_x_1:
        /*0020*/ HGMMA.64x8x16.F32.BF16 R24, gdesc[UR4], R24 ;
        /*0030*/ @P1 BRA `(.L_x_0) ;
        /*0040*/ LDL R2, [R1] ;
        /*0050*/ EXIT ;
.L_x_2:
        /*0060*/ SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR5], R0 ;
        /*0070*/ @!P0 BRA `(.L_x_2) ;
        /*0080*/ NOP ;
        /*0090*/ BRA `(.L_x_1) ;
"""


def test_a_loop_is_found_by_its_jumps_and_not_its_addresses():
    assert faults(OUT_OF_LINE, "") == []
    assert faults(OUT_OF_LINE.replace("NOP", "LDL R3, [R1]"), "") == ["spill: LDL R3, [R1]"]


def test_a_kernel_without_wgmma_may_not_spill_anywhere():
    assert faults(OUT_OF_LINE.replace("HGMMA", "HMMA"), "") == ["spill: STL [R1], R2", "spill: LDL R2, [R1]"]


def test_a_kernel_is_held_to_its_operators_expectations():
    assert findings("other", OUT_OF_LINE, "8 registers") == []
    assert findings("other", OUT_OF_LINE + "GLOBALTIMER", "8 registers") == ["other: expected no bounded waits"]
    assert findings("gemm_f16_x", OUT_OF_LINE, "8 registers") == ["gemm_f16_x: expected TMA or an asynchronous copy"]


def test_a_kernel_must_start_with_the_registers_that_it_trades():
    trade = "USETMAXREG.DEALLOC.CTAPOOL 0x38 ;\nUSETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xe0 ;" + OUT_OF_LINE
    assert findings("other", trade, "Used 168 registers") == []
    assert findings("other", trade, "Used 160 registers") == ["other: the registers that it trades don't add up"]


def test_a_layout_over_the_shared_memory_budget_fails_to_compile_with_the_numbers():
    (kernel,) = (
        kernel
        for kernel in runtime.representative_kernels("sm_90a")
        if kernel.name.endswith("bf16_d256_256_paged") and "e4m3" not in kernel.name
    )
    too_wide = kernel._replace(expression=kernel.expression.replace("256, 256}", "1024, 256}"))
    with pytest.raises(RuntimeError, match=r"(?s)over the architecture's budget.*Bytes=\d{6}, Budget=232448"):
        runtime.compile(too_wide, "sm_90a")
