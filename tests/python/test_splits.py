"""One call or several give the same bits, wherever docs/numerics.md lets the work be cut."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from attention_support import PAGE_SIZES, Q_FORMS, rows_at
from gdn_support import cut, gdn_inputs, run
from gemm_support import EVERY_FORMAT, FORMATS, SQUARE, TENSOR, each_part, label, product, take_rows
from samebits import reference
from scan_support import PIECE, random_input
from strategies import (
    FORMS,
    GROUPED_GEMMS,
    attention_batch,
    cuts,
    every_kind_of_attention,
    every_recurrent,
    gemm_call,
    quantize_call,
    sizes,
)
from support import BF16, E4M3, E5M2, F16, F32, assert_same_bits

# The planner picks their tiles, so a piece also takes another kernel than the whole. test_gemm.py has the same kernels.
PLANNED = [
    product(BF16, BF16),
    product(BF16, BF16, F32),
    product(F16, F16, F16),
    product(TENSOR, TENSOR),
    product((TENSOR, E4M3), (TENSOR, E5M2), F32),
    product((TENSOR, E5M2), (TENSOR, E4M3), F16),
]


def columns_of(b, columns):
    """The rows of `b` that give these columns of the product, which start at a block of its scales."""
    if getattr(b, "format", None) != SQUARE:
        return take_rows(b, columns)
    return sb.Quantized(b.data[columns], b.scale[columns.start // 128 : math.ceil(columns.stop / 128)], SQUARE)


@pytest.mark.parametrize("variant", PLANNED + EVERY_FORMAT[1:], ids=label)
@given(m=sizes(300), data=st.data())
def test_gemm_along_m_and_n(device, variant, m, data):
    arguments = gemm_call(variant, data.draw, (m,), device) | ({"tuning": None} if variant in PLANNED else {})
    whole, (a, b, bias) = sb.gemm(**arguments), (arguments[key] for key in ("a", "b", "bias"))
    along_n = cuts(whole.shape[1], 128 if variant.b_format == SQUARE else 1)
    for rows, columns in itertools.product(data.draw(cuts(m), label="rows"), data.draw(along_n, label="columns")):
        piece = {"a": take_rows(a, rows), "b": columns_of(b, columns), "bias": take_rows(bias, columns)}
        assert_same_bits(sb.gemm(**arguments | piece), whole[rows, columns], f"{rows=} {columns=}")


@pytest.mark.parametrize("variant", GROUPED_GEMMS, ids=label)
@given(m=sizes(300), data=st.data())
def test_grouped_gemm_into_dense_ones(device, variant, m, data):
    arguments = gemm_call(variant, data.draw, (m,), device)
    whole, bias = sb.grouped_gemm(**arguments), arguments["bias"]
    for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise(arguments.pop("offsets").tolist()))):
        b = each_part(lambda x, group=group: x[group], arguments["b"])
        own = {"a": take_rows(arguments["a"], rows), "b": b}
        own["bias"] = bias if bias is None or bias.ndim == 1 else bias[group]
        assert_same_bits(sb.gemm(**arguments | own), whole[rows], f"{group=}")


@pytest.mark.parametrize("format", FORMATS)
@given(m=sizes(300), data=st.data())
def test_quantize_between_blocks(device, format, m, data):
    """A row of "fp8_row" is one block, and so is only cut at its ends."""
    arguments = quantize_call(format, data.draw, (m,), device)
    whole, x = sb.quantize(**arguments).dequantize(), arguments.pop("x")
    height, width = 128 if format == SQUARE else 1, reference.BLOCK_LENGTHS.get(format, 1) or x.shape[1]
    for index in itertools.product(
        data.draw(cuts(m, height), label="rows"), data.draw(cuts(x.shape[1], width), label="columns")
    ):
        assert_same_bits(sb.quantize(x[index], **arguments).dequantize(), whole[index], str(index))


@every_kind_of_attention
@given(data=st.data())
def test_attention_dense_packed_and_paged(device, kind, data):
    batch = attention_batch(kind, data.draw, device)
    expected = batch.call(fill=0).run()
    for kv_form in "dense", "packed", data.draw(st.sampled_from(PAGE_SIZES), label="page size"):
        q_form = data.draw(st.sampled_from(Q_FORMS), label=f"q over {kv_form}")
        assert_same_bits(batch.run(q_form, kv_form, strided=True), expected, f"q {q_form}, kv {kv_form}")


@every_kind_of_attention
@given(data=st.data())
def test_a_prefill_into_chunks_and_steps(device, kind, data):
    """A call of short steps alone takes the decode kernel, so those get calls of their own."""
    batch = attention_batch(kind, data.draw, device, causal=True, align="bottom_right")
    prefill, trimmed = batch.run(tuning=sb.Tuning(split=1)), data.draw(st.booleans(), label="the cache is trimmed")
    chunks = [(b, chunk) for b, length in enumerate(batch.q_lens) for chunk in data.draw(cuts(length), label="chunks")]
    plans = st.builds(sb.Tuning, split=st.integers(0, 2), max_sms=st.sampled_from([0, 5]))
    for longest in 1, 8, math.inf:
        pieces = [batch.step(b, max(chunk.start, chunk.stop - longest), chunk.stop, trimmed) for b, chunk in chunks]
        actual = batch.select(pieces).run(*data.draw(FORMS, label="forms"), tuning=data.draw(plans, label="tuning"))
        assert_same_bits(actual, rows_at(prefill, batch.rows_of(pieces)), f"{pieces=}")


@every_recurrent
@given(batch=sizes(3), length=sizes(4) | sizes(300), data=st.data())
def test_a_recurrence_over_calls(device, operator, inputs, batch, length, data):
    arguments = inputs((batch, length), device)
    whole, pieces = (
        run(operator, arguments),
        data.draw(cuts(length, 64 if operator is sb.gdn_prefill else 1), label="calls"),
    )
    outs = [operator(**cut(arguments, slice(None), piece)) for piece in pieces]
    assert_same_bits((torch.cat(outs, 1), arguments["state"]), whole)


@pytest.mark.parametrize("operator", [sb.gdn_decode, sb.gdn_prefill], ids=["decode", "prefill"])
@given(length=sizes(128))
def test_no_output_of_gdn_depends_on_a_later_token(device, operator, length):
    arguments = gdn_inputs((1, 128), device)
    prefix, _ = run(operator, cut(arguments, slice(None), slice(length)))
    assert_same_bits(prefix, run(operator, arguments)[0][:, :length])


@pytest.mark.parametrize("op", ["sum", "prod", "logsumexp"])
@given(length=sizes(700) | sizes(10 * PIECE), data=st.data())
def test_a_prefix_of_a_scan(device, op, length, data):
    x, end = random_input((2, length), op=op).to(device), data.draw(sizes(length), label="prefix")
    assert_same_bits(sb.scan(x[:, :end], op=op), sb.scan(x, op=op)[:, :end])
