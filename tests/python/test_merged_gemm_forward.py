"""`merged_gemm_forward` is `gemm_forward` of the stacked matrices."""

import pytest
import torch

import samebits as sb
from gemm_gradient_support import drawn
from support import BF16, assert_same_bits


def example_calls(new, rows):
    return {
        "merged_gemm_forward": {"a": new(rows, 64), "first": new(16, 64), "second": new(16, 64), "activation": "geglu"}
    }


@pytest.mark.parametrize(("widths", "activation"), [((136, 136), "swiglu"), ((64, 9, 40), "gelu")])
def test_the_bits_of_stacked_matrices(widths, activation, device):
    a, b = drawn({"a": (70, 72), "b": (sum(widths), 72)}, BF16, device).values()
    got = sb.merged_gemm_forward(a, *map(torch.clone, b.split(widths)), activation=activation)
    assert_same_bits(got, sb.gemm_forward(a, b, activation=activation))
