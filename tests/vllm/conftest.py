"""Turns the plugin on, keeps vLLM on loopback, and without a GPU gives it a platform for the CPU."""

import os
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
paths = [HERE, HERE.parent / "python"]
os.environ |= {
    "SAMEBITS_VLLM": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
if not torch.cuda.is_available():
    paths.append(HERE / "cpu_platform")
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
sys.path += map(str, paths)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, paths)]))
