"""`scan`: each operator, through every tiling."""

from functools import partial

import torch

import samebits as sb
from golden_inputs import BF16, F16, F32, normal, special, subnormal, wide, zeros
from samebits.check.seeded import Draw


def near_one(draw, kind):
    """Within 2^-7 of it, so that a long product stays finite."""
    reach = 1 << kind.fraction_bits - 7
    return (kind.bias << kind.fraction_bits) + draw.integers(-2 * reach, reach)


def scan(name, device, *, shape=(3, 9000), kind=F32, codes=normal, restarts=None, **options):
    x = kind.tensor(codes(Draw(name, shape), kind), device)
    if restarts:
        changes = torch.from_numpy(Draw(name, shape[-1:]).one_in(restarts[1])).to(device)
        options[restarts[0]] = changes.nonzero().flatten() if restarts[0] == "offsets" else changes.cumsum(0)
    return [sb.scan(x, **options)]


def cases():
    for op in "sum", "prod", "min", "max", "logsumexp":
        usual = near_one if op == "prod" else normal
        for label, codes in {"usual": usual, "special": special(wide), "subnormal": subnormal, "zeros": zeros}.items():
            yield f"scan-{op}-{label}", partial(scan, op=op, codes=codes, shape=(12, 700))
        yield f"scan-{op}-f64", partial(scan, op=op, codes=usual, out_dtype=torch.float64)
    for kind in BF16, F16:
        yield f"scan-{kind.name}", partial(scan, kind=kind)
    long = partial(scan, shape=(600_000,))
    yield "scan-long", long
    yield "scan-long-reverse-exclusive", partial(long, reverse=True, exclusive=True, init=0.1)
    yield "scan-columns", partial(scan, shape=(1200, 80), axis=0)
    for restarts in ("offsets", 40), ("offsets", 50_000), ("keys", 40), ("keys", 50_000):
        yield f"scan-{restarts[0]}-{restarts[1]}", partial(long, restarts=restarts)
