"""What `log_softmax_backward` does with an index. test_softmax_backward.py has what it shares with the other forms."""

import math

import pytest
import torch

import samebits as sb
from row_support import cases
from support import BF16, F32, assert_same_bits, indices, normal


def example_calls(new, rows):
    x = new(rows, 50)
    index = torch.arange(rows, device=x.device)
    return {"log_softmax_backward": {"grad": new(rows, dtype=F32), "x": x, "index": index, "out": x}}


@cases("length", [(64,), (151936,)])
def test_a_picked_entry_gives_the_bits_of_a_one_hot_gradient(length, device):
    x, grad = (3 * normal((5, length), device, 0)).to(BF16), normal((5,), device, 1)
    x[:, 9] = -math.inf
    index, temperature = indices([9, 0, 63, length - 1, length // 7], device), normal((5,), device, 2).exp()
    one_hot = torch.zeros_like(x, dtype=F32).scatter(1, index.long()[:, None], grad[:, None])
    got = sb.log_softmax_backward(grad, x, index=index, temperature=temperature)
    assert_same_bits(got, sb.log_softmax_backward(one_hot, x, temperature=temperature))
    assert got.isfinite().all()


def test_an_index_outside_the_row_gives_nan(device):
    x = normal((3, 64), device, 0).to(BF16)
    got = sb.log_softmax_backward(torch.ones((), device=device), x, index=indices([-1, 5, 64], device))
    assert got.isnan().sum(1).tolist() == [64, 0, 64]


def test_a_gradient_of_the_wrong_shape_is_refused():
    x = normal((3, 64), "cpu", 0)
    with pytest.raises(ValueError, match=r"grad has shape \[3, 64\]; it must have one element for each row"):
        sb.log_softmax_backward(x, x, index=indices([0, 1, 2], "cpu"))
    with pytest.raises(ValueError, match=r"grad has shape \[3\]; it must be \[3, 64\]"):
        sb.log_softmax_backward(x[:, 0], x)
