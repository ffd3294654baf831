"""`moe_forward` has the result of `moe`, and keeps the pre-activations in the order of the experts."""

import pytest
import torch

import samebits as sb
from gemm_gradient_support import drawn
from support import BF16, assert_same_bits, normal


def example_calls(new, rows):
    ids = (new(rows, 2) * 9).long() % 3 - 1
    arguments = {"x": new(rows, 64), "w_gate_up": new(2, 64, 64), "w_down": new(2, 64, 32)}
    return {"moe_forward": arguments | {"expert_ids": ids, "expert_weights": new(rows, 2)}}


@pytest.mark.parametrize("formats", [None, ("fp8_1x128", "fp8_128x128"), ("fp8_row", "fp8_row")], ids=str)
def test_the_slots_are_sorted_stably_and_skipped_ones_are_zeros(formats, device):
    x, gate_up, down = drawn(
        {"x": (30, 128), "gate_up": (3, 256, 128), "down": (3, 128, 128)}, BF16, device, 0.3
    ).values()
    weights = normal((30, 2), device, 5)
    ids = (weights * 100).long() % 4
    pairs = ids.flatten().argsort(stable=True)
    offsets, rows = torch.searchsorted(ids.flatten()[pairs], torch.arange(4, device=device)), x[pairs // 2]
    if formats:
        x, rows, gate_up, down = map(sb.quantize, (x, rows, gate_up, down), sorted(2 * formats, key=formats.index))
    expected = sb.moe(x, gate_up, down, ids, weights), sb.grouped_gemm(rows, gate_up, offsets)
    assert_same_bits(sb.moe_forward(x, gate_up, down, ids, weights), expected)
