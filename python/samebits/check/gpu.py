"""Trials on a GPU. PyTorch only holds the arrays and captures the graph."""

from typing import Any

import numpy as np
import torch

import samebits as sb
from samebits.check.backend import Operator
from samebits.check.trial import Array


class Gpu:
    def __init__(self, index: int) -> None:
        self.name = f"GPU {index}"
        self._device = torch.device("cuda", index)

    def run(self, operator: Operator, *operands: Any, **options: Any) -> Array:
        return _download(operator(*self._upload(operands), **self._upload(options)))

    def rerun(self, operator: Operator, *operands: Any, **options: Any) -> list[Array]:
        """Eagerly, on a few SMs, and in a graph while another stream is busy."""
        operands, options = self._upload(operands), self._upload(options)
        outs = [operator(*operands, **options), operator(*operands, **options, tuning=sb.Tuning(max_sms=6))]
        with torch.cuda.device(self._device):
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            with torch.cuda.graph(graph, stream=side):
                outs.append(operator(*operands, **options))
            with torch.cuda.stream(side):
                load = torch.ones(4096, 4096, dtype=torch.bfloat16, device=self._device)
                for _ in range(8):
                    sb.gemm(load, load)
            graph.replay()
            torch.cuda.synchronize()
        return [_download(out) for out in outs]

    def _upload(self, value: Any) -> Any:
        match value:
            case np.ndarray():  # through bytes: PyTorch doesn't know ml_dtypes' types, but it has their names
                raw = torch.from_numpy(value.flatten().view(np.uint8)).to(self._device)
                return raw.view(getattr(torch, value.dtype.name)).reshape(value.shape)
            case sb.Quantized():
                return sb.Quantized(self._upload(value.data), self._upload(value.scale), value.format)
            case tuple():
                return tuple(map(self._upload, value))
            case dict():
                return {name: self._upload(item) for name, item in value.items()}
        return value


def _download(tensor: torch.Tensor) -> Array:
    return tensor.view(torch.uint8).cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))
