"""The gradients of `moe_sum`."""

import pytest
import torch

import samebits as sb
from gemm_gradient_support import assert_as_accurate, drawn
from support import BF16, F16, name


def example_calls(new, rows):
    return {"moe_sum_backward": {"grad": new(rows, 16), "results": new(rows, 3, 16), "weights": new(rows, 3)}}


def weighted_sum(results, weights):
    return (results * weights[..., None]).sum(1)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
def test_as_accurate_as_pytorch(dtype, device):
    inputs = drawn({"results": (41, 3, 264), "weights": (41, 3)}, dtype, device)
    assert_as_accurate(sb.moe_sum, weighted_sum, weighted_sum, inputs)


@pytest.mark.parametrize(
    ("grad", "message"),
    [(torch.zeros(2, 8), "grad has type"), (torch.zeros(3, 8, dtype=BF16), "grad has shape")],
)
def test_bad_input_is_named(grad, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sb.moe_sum_backward(grad, torch.zeros(2, 3, 8, dtype=BF16), torch.zeros(2, 3))
