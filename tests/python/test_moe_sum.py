"""`moe_sum` of each slot's result has the bits of `moe`."""

import pytest
import torch

import samebits as sb
from support import BF16, F16, F32, assert_same_bits, laid_out, normal


def example_calls(new, rows):
    return {"moe_sum": {"results": new(rows, 3, 16), "weights": new(rows, 3), "out_dtype": F32}}


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "top_k"), [(BF16, 3), (F16, 14)], ids=str)
def test_experts_that_ran_apart_sum_to_the_bits_of_one_call(dtype, top_k, device):
    x, gate_up, down = ((normal(shape, device, 0) / 4).to(dtype) for shape in ((9, 264), (4, 64, 264), (4, 264, 32)))
    weights = laid_out(normal((9, top_k), device, 1), "transposed")
    ids, pairs = (weights.abs() * 100).long() % 4, x.repeat_interleave(top_k, 0)
    slots, ones = ids.reshape(-1, 1), weights.new_ones(9 * top_k, 1)
    halves = [sb.moe(pairs, gate_up[i : i + 2], down[i : i + 2], slots - i, ones) for i in (0, 2)]
    out = sb.moe_sum(sum(halves).view(9, top_k, -1), weights, out_dtype=F32)
    assert_same_bits(out, sb.moe(x, gate_up, down, ids, weights, out_dtype=F32))


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (torch.zeros(2, 3, 12, dtype=BF16), "multiple of 8"),
        (torch.zeros(2, 24, dtype=BF16), "results has shape"),
        (torch.zeros(2, 3, 16, dtype=BF16)[..., :8], "must be dense"),
        (torch.zeros(49, dtype=BF16)[1:].view(2, 3, 8), "aligned"),
        (torch.zeros(2, 4, 8, dtype=BF16), "weights has shape"),
    ],
)
def test_bad_input_is_named(results, message):
    with pytest.raises(ValueError, match=message):
        sb.moe_sum(results, torch.zeros(2, 3))
