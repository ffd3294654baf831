"""Inputs for scans, and the results that they must have."""

import itertools
import math

import numpy as np
import torch

from samebits import reference
from support import BF16, F16, F32

F64 = torch.float64
RUN, BUNDLE, PIECE = 33, 33 * 16, 33 * 256
RADICES = (33, 16, 16, 32, 32, 32, 32, 32)
OPS = ("sum", "prod", "min", "max", "logsumexp")
FLOATS = (BF16, F16, F32, F64)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "logsumexp": np.logaddexp}


def random_input(shape, dtype=F32, op="sum", seed=0):
    """Host values whose scan neither overflows nor settles early, so that a wrong carry shows."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if not dtype.is_floating_point:
        count = math.prod(shape) * dtype.itemsize
        x = torch.randint(256, (count,), generator=generator, dtype=torch.uint8) | (op == "prod")
        return x.view(dtype).view(shape)
    x = torch.randn(shape, generator=generator, dtype=F64)
    return ((x / 200).exp() if op == "prod" else x).to(dtype)


def random_offsets(length, mean, seed=0, dtype=torch.int32):
    """From 0 to `length`. Some segments are empty."""
    cuts = torch.randint(length + 1, (length // mean,), generator=torch.Generator().manual_seed(seed)).sort().values
    return torch.cat([torch.tensor([0]), cuts, torch.tensor([length])]).to(dtype)


def keys_of(offsets):
    """Keys that change at the offsets. Earlier keys come back."""
    lengths = offsets.diff()[offsets.diff() > 0]
    return (torch.arange(len(lengths)) % 3).repeat_interleave(lengths)


def by_segment(function, x, offsets):
    """`function` of each segment of the last axis, alone."""
    return torch.cat([function(x[..., begin:end]) for begin, end in itertools.pairwise(offsets.tolist())], -1)


def exact(x, op="sum"):
    """Through NumPy, since PyTorch has no arithmetic on wide unsigned integers."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(reference.scan((x.double() if x.is_floating_point() else x).numpy(), op=op))


def in_documented_order(x, op="sum"):
    """The hierarchy of docs/numerics.md, for a vector of FP32 or FP64."""
    ufunc = UFUNCS[op]
    values, size = x.numpy(), 1
    for radix in RADICES:
        children = min(radix, math.ceil(len(x) / size))
        groups = np.pad(values, (0, -len(x) % (size * children))).reshape(-1, children, size)
        for child in range(1, children):
            groups[:, child] = ufunc(groups[:, child - 1, -1:], groups[:, child])
        values, size = groups.reshape(-1)[: len(x)], min(size * radix, len(x))
    return torch.from_numpy(values)
