"""`embedding`. test_embedding_backward.py has its gradient."""

import pytest
import torch

import samebits as sb
from row_support import assert_same_on_few_sms, cases
from support import BF16, F16, F32, Guarded, assert_same_bits, indices, laid_out, normal, refused_on_the_cpu


def example_calls(new, rows):
    weight = new(7, 16, dtype=F32)
    ids = torch.arange(rows, device=weight.device) % 3
    return {"embedding": {"ids": ids, "weight": weight, "padding_idx": -1, "out_dtype": BF16}}


@cases(
    "length,dtype,out_dtype,layout",
    [(576, BF16, BF16, "padded", "sanitize"), (1032, F32, BF16, "dense"), (5, F16, F32, "misaligned", "sanitize")],
)
def test_it_copies_and_rounds_each_ids_row(length, dtype, out_dtype, layout, device):
    weight = laid_out(normal((50, length), device, 0).to(dtype), layout)
    ids = (normal((9, 4), device, 1).abs() * 100).long().remainder(50).T
    out = Guarded((4, 9, length), out_dtype, device, layout)
    sb.embedding(ids, weight, out=out.tensor, padding_idx=0)
    assert_same_bits(out.tensor, weight[ids].to(out_dtype))
    out.assert_guards_intact()
    assert_same_bits(sb.embedding(ids[1, 2].int(), weight), weight[ids[1, 2]])
    assert sb.embedding(ids[:0], weight).shape == (0, 9, length)
    assert_same_on_few_sms(sb.embedding, ids, weight)


@pytest.mark.sanitize
@pytest.mark.parametrize("bad", [-1, 50, 2**32])
def test_an_id_outside_the_table_is_refused_or_gives_nan(bad, device):
    weight = normal((50, 576), device, 0).to(BF16)
    with refused_on_the_cpu(device, f"ids has {bad} for token 1; it must be from 0 to 49"):
        assert sb.embedding(indices([3, bad], device, torch.int64), weight).isnan().sum(1).tolist() == [0, 576]


def test_bad_input_is_refused():
    ids, weight = indices([1, 2], "cpu"), normal((5, 8), "cpu", 0)
    with pytest.raises(TypeError, match="ids has type f32; it must be i32 or i64"):
        sb.embedding(ids.float(), weight)
    with pytest.raises(ValueError, match=r"weight has shape \[8\]; it must be \[V, D\]"):
        sb.embedding(ids, weight[0])
    with pytest.raises(ValueError, match="its last axis must have stride 1"):
        sb.embedding(ids, weight.T)
    with pytest.raises(ValueError, match="padding_idx is 5; it must be from -5 to 4"):
        sb.embedding(ids, weight, padding_idx=5)
    with pytest.raises(ValueError, match=r"out at .* overlaps weight"):
        sb.embedding(ids, weight, out=weight[:2])
