"""Runs the GPU's approximate instructions, and their models, on any of the 2^32 inputs."""

import ctypes
import functools
from pathlib import Path

import torch

from samebits import runtime

ROOT = Path(__file__).resolve().parents[2]
INSTRUCTIONS = {
    "exp2": "ex2.approx.ftz.f32",
    "log2": "lg2.approx.ftz.f32",
    "reciprocal": "rcp.approx.ftz.f32",
    "rsqrt": "rsqrt.approx.ftz.f32",
    "tanh": "tanh.approx.f32",
}
SOURCE = """
#include "cpu/approximate.h"
extern "C" __global__ void both(float* results, unsigned first) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  const float x = __uint_as_float(first + i);
  asm(INSTRUCTION " %0, %1;" : "=f"(results[i]) : "f"(x));
  results[gridDim.x * blockDim.x + i] = samebits::cpu::approximate::MODEL(x);
}
"""


def cubin(name):
    """The models use integers alone, so they give the CPU's results on a GPU too."""
    nvrtc, program, size = ctypes.CDLL(runtime.info().nvrtc.path), ctypes.c_void_p(), ctypes.c_size_t()
    options = ["-arch=sm_90a", "-std=c++20", "-default-device", f"-I{ROOT}/src", f"-I{ROOT}/include"]
    options += [f"-DMODEL={name}", f'-DINSTRUCTION="{INSTRUCTIONS[name]}"']
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.encode(), b"both.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    kind = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, result)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, result.value.decode()
    return result


@functools.cache
def _kernel(name):
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), cubin(name)) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"both") == 0
    return functools.partial(driver.cuLaunchKernel, kernel)


def instruction_and_model(name, first, count):
    """`[2, count]`, for the inputs whose bits count up from `first`."""
    results = torch.zeros(2, count, device="cuda")
    arguments = ctypes.c_void_p(results.data_ptr()), ctypes.c_uint(first)
    pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, arguments))
    assert _kernel(name)(count // 256, 1, 1, 256, 1, 1, 0, None, pointers, None) == 0
    return results


def binade(name, power):
    """The instruction's results from 2^power up to twice that."""
    return instruction_and_model(name, 127 + power << 23, 2**23)[0].cpu().numpy()
