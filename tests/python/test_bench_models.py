"""The benchmark's rows for whole models, at a tiny size."""

from dataclasses import replace

import pytest
import torch
from rich.console import Console

from hf_support import VOCABULARY, WHOLE, make
from samebits.bench.contest import Contest
from samebits.bench.report import Entry, Report, Row
from samebits.bench.table import tables
from samebits.bench.workloads import GROUPS, OURS
from samebits.bench.workloads.models import LLAMA, QWEN3_NEXT, STOCK
from samebits.bench.workloads.training import QWEN3_MOE

ROWS = GROUPS["models"].rows
STEPS = *GROUPS["training-dense"].rows, *GROUPS["training-moe"].rows


def shrunk(row):
    make(row.shape.family)  # which keeps the stock model off FLA
    settings = WHOLE[row.shape.family] | {"vocab_size": VOCABULARY, "initializer_range": 0.12, "num_experts_per_tok": 5}
    return replace(row, tokens=9, batch=min(row.batch, 2), shape=replace(row.shape, settings=settings))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_both_models_compute_the_same_logits(row):
    contest = Contest(shrunk(row), "cpu")
    ((_, stock, *_),) = contest.peers()[STOCK]
    assert 0 < contest.error(contest.ours()) < 0.04
    assert contest.error(stock) < 0.04


@pytest.mark.parametrize("row", STEPS, ids=lambda row: row.name)
def test_both_models_compute_the_same_gradient(row):
    contest = Contest(shrunk(row), "cpu")
    ((_, stock, *_),) = contest.peers()[STOCK]
    assert 0 < contest.error(contest.ours()) < 0.06
    assert contest.error(stock) == 0


def test_a_decode_step_can_be_repeated():
    contest = Contest(shrunk(ROWS[1]), "cpu")
    for (call,) in contest.ours(), contest.peers()[STOCK][0].contestant:
        assert torch.equal(call(), call())


def test_the_shapes_are_the_published_ones():
    assert LLAMA.without_weights().num_parameters() == 8_030_261_248
    assert round(QWEN3_MOE.without_weights().num_parameters() / 1e8) == 305
    whole = replace(QWEN3_NEXT, settings={**QWEN3_NEXT.settings, "num_hidden_layers": 48})
    assert round(whole.without_weights().num_parameters() / 1e9) == 80


@pytest.mark.parametrize(("scratch", "verdict"), [(155, "met"), (156, "missed"), (None, "incomplete")])
def test_peak_memory_is_held_to_the_stock_models(scratch, verdict):
    entries = {OURS: Entry(1.0, scratch_bytes=scratch), STOCK: Entry(2.0, scratch_bytes=100)}
    console = Console(width=160)
    with console.capture() as captured:
        console.print(*tables(Report({}, [Row("models", ROWS[0].name, 0, entries, input_bytes=1000)])))
    assert next(line for line in captured.get().splitlines() if ROWS[0].name in line).split()[-1] == verdict
