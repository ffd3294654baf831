"""A row or a request has the same bits alone, and at any place among strangers."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from attention_support import rows_at
from gdn_support import TOKENS, cut, offsets_of, run
from gemm_support import each_part, label, take_rows
from scan_support import PIECE, random_input
from strategies import (
    FORMS,
    GROUPED_GEMMS,
    ROW_OPERATORS,
    SUBJECTS,
    attention_batch,
    cuts,
    every,
    every_kind_of_attention,
    every_recurrent,
    gemm_call,
    row_subject,
    sizes,
)
from support import POISON, assert_same_bits, bits, elements, indices

VOCABULARIES = [row_subject(operator, 151936) for operator in ROW_OPERATORS]


@every([subject for subject in SUBJECTS + VOCABULARIES if subject.per_row])
@given(data=st.data())
def test_a_row(device, subject, data):
    """On a GPU the number of rows changes the plan, so there every operator gets many."""
    count = data.draw(sizes(300 if device == "cuda" else subject.most_rows, 2), label="rows")
    place = data.draw(sizes(count - 1, 0), label="place")
    arguments, own = subject.build(data.draw, (count,), device), slice(place, place + 1)
    batched = {key: x for key, x in arguments.items() if key in subject.per_row}
    alone = subject.dense_results(arguments | {key: take_rows(x, own) for key, x in batched.items()})
    if data.draw(st.booleans(), label="the strangers are NaN"):
        for x, strangers in itertools.product(batched.values(), (slice(place), slice(place + 1, None))):
            each_part(lambda part, rows=strangers: bits(part)[rows].fill_(POISON), x)
    assert_same_bits(tuple(take_rows(x, own) if x.ndim else x for x in subject.results(arguments)), alone)


@pytest.mark.parametrize("variant", GROUPED_GEMMS, ids=label)
@given(data=st.data())
def test_a_row_of_a_group(device, variant, data):
    """Alone, it is the only row of its group, and the other groups are empty."""
    count = data.draw(sizes(300, 2), label="rows")
    arguments, place = gemm_call(variant, data.draw, (count,), device), data.draw(sizes(count - 1, 0), label="place")
    own = slice(place, place + 1)
    alone = {"a": take_rows(arguments["a"], own), "offsets": (arguments["offsets"] > place).int()}
    assert_same_bits(sb.grouped_gemm(**arguments)[own], sb.grouped_gemm(**arguments | alone))


def one_head(x, head):
    data = elements(x)[:, head : head + 1]
    if not isinstance(x, sb.Quantized):
        return data
    return sb.Quantized(data, x.scale.flatten()[head if x.scale.numel() > 1 else 0], x.format)


@every_kind_of_attention
@given(data=st.data())
def test_a_sequence_of_attention(device, kind, data):
    """Without its neighbours, and without the other heads."""
    batch = attention_batch(kind, data.draw, device)
    together, head = (
        batch.run(*data.draw(FORMS, label="forms")),
        data.draw(sizes(batch.q.shape[1] - 1, 0), label="head"),
    )
    kv_head = head // (batch.q.shape[1] // batch.k.shape[1])
    sinks = None if batch.options["sinks"] is None else batch.options["sinks"][head : head + 1]
    for b in range(len(batch.q_lens)):
        alone, expected = batch.select([batch.whole(b)]), rows_at(together, batch.rows_of([batch.whole(b)]))
        assert_same_bits(alone.run(), expected, f"sequence {b}")
        narrow = replace(alone, q=one_head(alone.q, head), k=one_head(alone.k, kv_head), v=one_head(alone.v, kv_head))
        assert_same_bits(narrow.run(sinks=sinks), tuple(x[:, head : head + 1] for x in expected), f"{b=} {head=}")


@every_recurrent
@given(strangers=st.tuples(*[st.lists(sizes(70, 0), max_size=3)] * 2), length=sizes(140), data=st.data())
def test_a_packed_sequence_in_any_slot_among_nan(device, operator, inputs, strangers, length, data):
    before, after = strangers
    lengths, own = [*before, length, *after], slice(sum(before), sum(before) + length)
    slots = data.draw(st.permutations(range(len(lengths))), label="slots")
    packed, slot = inputs((sum(lengths),), device, slots=len(slots)), slots[len(before)]
    alone = run(operator, cut(packed, None, own), state=packed["state"][slot, None])
    for key in filter(packed.__contains__, TOKENS):
        packed[key][: own.start] = packed[key][own.stop :] = math.nan
    out, state = run(operator, packed, offsets=offsets_of(lengths, device), slots=indices(slots, device))
    assert_same_bits((out[None, own], state[slot, None]), alone)


@given(length=sizes(700) | sizes(10 * PIECE), data=st.data())
def test_a_segment_and_a_column_of_a_scan(device, length, data):
    x, segments = random_input((length, 3)).to(device), data.draw(cuts(length), label="segments")
    column = x[:, 1].contiguous()
    assert_same_bits(sb.scan(x, axis=0)[:, 1], sb.scan(column), "the column")
    together = sb.scan(column, offsets=indices([segment.start for segment in segments], device))
    assert_same_bits(together, torch.cat([sb.scan(column[segment]) for segment in segments]), "the segments")
