"""Runs vLLM's CUDA wheel, with the GPU's own model runner, without a GPU. Triton interprets its kernels."""


def name():
    return "cpu_platform.platform.CpuPlatform"
