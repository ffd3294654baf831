"""FP8 attention's error against context length."""

import math
from typing import Any

import torch

import samebits as sb
from samebits import reference
from samebits.bench.operands import random_operand
from samebits.bench.report import ErrorPoint
from samebits.bench.workloads import ERROR_LIMITS, OURS
from samebits.bench.workloads.attention import Attention, Requests
from samebits.bench.workloads.attention_peers import cudnn_fp8

CONTESTANTS = OURS, "cuDNN"
QUERIES, DIM = 128, 128


def measure(contestant: str, keys: int, v_mean: int, device: str) -> ErrorPoint:
    """One head with no mask. Every contestant gets the same inputs."""
    work = Attention((Requests(1, QUERIES, keys),), heads=1, kv_heads=1, dim=DIM, formats="FP8")
    generator = torch.Generator(device).manual_seed(keys)
    operands = [random_operand(spec, generator, mean) for spec, mean in zip(work.inputs, (0, 0, v_mean), strict=True)]
    exact = reference.attention(*operands)
    out = sb.attention(*operands).double() if contestant == OURS else _cudnn(operands, float(exact.abs().max()))
    error = float((out - exact).norm() / exact.norm())

    if not math.isfinite(error):
        return ErrorPoint(contestant, keys, v_mean, failure="the result is not finite")
    over = contestant == OURS and error > ERROR_LIMITS[v_mean]
    return ErrorPoint(contestant, keys, v_mean, error, "the error is over the limit" if over else None)


def _cudnn(operands: list[Any], largest: float) -> torch.Tensor:
    """Its FP8 output gets the scale that suits it: a power of two, so that 1 is exact, with room to spare."""
    scale = torch.tensor(2.0 ** math.floor(math.log2(128 / largest)), device=operands[0].data.device)
    return cudnn_fp8(*operands, causal=False, out_scale=scale).double() / scale
