"""Per-tensor `quantize` and `dequantize`."""

from functools import partial

import numpy as np

import samebits as sb
from golden_inputs import BF16, E4M3, E5M2, F16, F32, any_code, normal, quantized, special, subnormal, wide, zeros
from samebits.check.seeded import Draw


def quantize(name, device, *, kind, element, codes, scale=None):
    x = kind.tensor(codes(Draw(name, (257, 255)), kind), device)
    result = sb.quantize(x, "fp8_tensor", scale=scale, element=element.name)
    return [result.data, result.scale]


def dequantize(name, device, *, element, scale):
    return [quantized(element.tensor(np.arange(256), device), scale).dequantize()]


def cases():
    for element in E4M3, E5M2:
        for kind in BF16, F16, F32:
            prefix = f"quantize-{kind.name}-{element.name}"
            call = partial(quantize, kind=kind, element=element)
            for codes in normal, subnormal, any_code, zeros:
                yield f"{prefix}-measured-{codes.__name__}", partial(call, codes=codes)
            yield f"{prefix}-unscaled", partial(call, codes=any_code, scale=1.0)
            yield f"{prefix}-scaled", partial(call, codes=special(wide), scale=0.37)
        for scale in 1.0, -0.3, 1e-40, 3e37:
            yield f"dequantize-{element.name}-{scale}", partial(dequantize, element=element, scale=scale)
