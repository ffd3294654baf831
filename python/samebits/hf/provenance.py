"""Describes a patched model, for the header of the rollouts that it computes."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import samebits as sb
from samebits.hf import sharding, weights
from samebits.hf.patching import check_wholly_patched, is_chunked, quantize_of
from samebits.hf.sealed import unsealed
from samebits.hf.support import refusal
from samebits.hf.wrappers import unwrapped
from samebits.rollouts import Header

_PIECE = 2**25  # bytes that a thread copies to the host and hashes at a time
_THREADS = 8


def header(model: torch.nn.Module) -> Header:
    """The header for rollouts that the model computes as it is now, on its device. It reads every weight."""
    inner = unwrapped(model)
    check_wholly_patched(inner)
    if is_chunked(inner):
        raise refusal("recording or verifying with gdn='chunked', under which scoring lacks decoding's bits")
    gpu = sb.runtime.info().driver.gpus[inner.device.index] if inner.device.type == "cuda" else None
    return Header(
        version=sb.__version__,
        numerics_version=sb.numerics_version,
        architecture=sb.runtime.target(gpu.index).arch if gpu else "cpu",
        family=inner.config.model_type,
        dtype=str(weights.working_dtype(inner)).removeprefix("torch."),
        quantize=quantize_of(inner),
        weights=None if sharding.is_sharded(model.modules()) else _fingerprint(inner),
        capability=f"{gpu.major}.{gpu.minor}" if gpu else None,
    )


def _fingerprint(model: Any) -> str:
    """A hash of each tensor's name and hash, in the order of the names. It is part of the stored format."""
    dtype = weights.working_dtype(model)
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)  # the threads don't share this one's stream

    def line(entry: tuple[str, torch.nn.Module, str]) -> str:
        path, module, name = entry
        return f"{path} {_digest(unsealed(weights.working(module, name)), dtype)}\n"

    with ThreadPoolExecutor(_THREADS) as pool:
        return "sha256:" + hashlib.sha256("".join(sorted(pool.map(line, _tensors(model)))).encode()).hexdigest()


def _tensors(model: Any) -> Iterator[tuple[str, torch.nn.Module, str]]:
    """Those that a checkpoint holds: each one's full name, its module, and its name in that."""
    for path, module in model.named_modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}", module, name


def _digest(tensor: torch.Tensor, dtype: torch.dtype) -> str:
    """Loaders differ in which small tensors they widen to FP32, so one that fits the model's type is hashed in that."""
    if tensor.dtype == torch.float32 and torch.equal(tensor.to(dtype).float(), tensor):
        tensor = tensor.to(dtype)
    digest = hashlib.sha256()
    for piece in tensor.contiguous().view(-1).view(torch.uint8).split(_PIECE):  # type: ignore[no-untyped-call]
        digest.update(piece.cpu().numpy())
    return digest.hexdigest()
