"""Trials on a GPU. PyTorch only holds the arrays and captures the graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import samebits as sb
from samebits.check.backend import Operator, Updated
from samebits.check.trial import Array


class Gpu:
    def __init__(self, index: int) -> None:
        self.name, self.device = f"GPU {index}", f"cuda:{index}"
        self._device = torch.device("cuda", index)

    def run(self, operator: Operator, *operands: Any, **options: Any) -> Any:
        return _download(self._bind(operator, operands, options)())

    def rerun(self, operator: Operator, *operands: Any, **options: Any) -> list[Any]:
        """Eagerly, on a few SMs, and in a graph while another stream is busy."""
        eager, narrow, captured = (self._bind(operator, operands, options) for _ in range(3))
        outs = [eager(), narrow(tuning=sb.Tuning(max_sms=6))]
        with torch.cuda.device(self._device):
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            with torch.cuda.graph(graph, stream=side):
                outs.append(captured())
            with torch.cuda.stream(side):
                load = torch.ones(4096, 4096, dtype=torch.bfloat16, device=self._device)
                for _ in range(8):
                    sb.gemm(load, load)
            graph.replay()
            torch.cuda.synchronize()
        return [_download(out) for out in outs]

    def _bind(self, operator: Operator, operands: tuple[Any, ...], options: dict[str, Any]) -> Operator:
        """The call, on arrays of its own."""
        return partial(operator, *_convert(operands, self._to_tensor), **_convert(options, self._to_tensor))

    def _to_tensor(self, array: Array) -> torch.Tensor:
        """Through bytes: PyTorch doesn't know ml_dtypes' types, but it has their names."""
        raw = torch.from_numpy(array.flatten().view(np.uint8)).to(self._device)
        return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def _to_array(tensor: torch.Tensor) -> Array:
    raw = tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy()
    dtype = str(tensor.dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8")
    return raw.view(dtype).reshape(tensor.shape)


def _download(result: Any) -> Any:
    return _convert(result, _to_array)


def _convert(value: Any, convert: Callable[[Any], Any]) -> Any:
    """`value` with each array in it converted."""
    match value:
        case np.ndarray() | torch.Tensor():
            return convert(value)
        case Updated():
            return convert(value.array)
        case sb.Quantized():
            arrays = {"data": value.data, "scale": value.scale, "global_scale": value.global_scale}
            return replace(value, **_convert(arrays, convert))
        case tuple():
            items = [_convert(item, convert) for item in value]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        case dict():
            return {name: _convert(item, convert) for name, item in value.items()}
    return value
