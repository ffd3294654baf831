"""The benchmark's checks, arithmetic and files. No test looks at a measured time."""

import json
import math
from dataclasses import replace

import pytest
import torch
from rich.console import Console

from samebits.bench import contest, timing
from samebits.bench.contest import Contest
from samebits.bench.report import Entry, HostCost, Report, Row
from samebits.bench.table import tables
from samebits.bench.workloads import GROUPS, OURS, Gemm, Prefill
from samebits.cli import main

SMALL = [Gemm(48, 160, 256), Prefill(2, 4, 2, 144, 64), Prefill(1, 8, 1, 144, 64, causal=True)]
SMALL += [replace(workload, fp8=True) for workload in SMALL]


def report_of(group, ratios):
    """A made-up run in which the live peer takes `ratios` times as long as we do."""
    peer = GROUPS[group].floor.peers[0]
    rows = [
        Row(group, row.name, row.multiply_adds, {OURS: Entry(2000.0), peer: Entry(2000.0 * ratio)})
        for row, ratio in zip(GROUPS[group].rows, ratios, strict=False)
    ]
    return Report({"device": "a [bold]made-up $GPU$"}, rows)


def text_of(report):
    console = Console(width=140)
    with console.capture() as capture:
        for table in tables(report):
            console.print(table)
    return capture.get()


def test_the_large_rows_are_judged_apart():
    everything, large = report_of("gemm-bf16", [1.1] * 6 + [0.5] * 4).summaries("gemm-bf16")
    assert everything.mean == pytest.approx(1.1**0.6 * 0.5**0.4)
    assert (everything.meets_floor, everything.meets_goal) == (False, False)
    assert (large.label, large.mean) == ("M >= 512", pytest.approx(1.1))
    assert (large.meets_floor, large.meets_goal) == (True, True)


@pytest.mark.parametrize(("worst", "met"), [(0.83, True), (0.82, False)])
def test_one_slow_row_misses_the_floor(worst, met):
    summary = next(report_of("gemm-fp8", [2, worst, *[2] * 8]).summaries("gemm-fp8"))
    assert summary.worst == (pytest.approx(worst), "4096x4096x4096")
    assert summary.meets_floor is met


def test_the_goal_is_against_the_best_peer():
    report = report_of("prefill-fp8", [1.3] * 11)
    for row in report.rows:
        row.entries["FA3"] = Entry(2200.0, recorded=True)
    summary = next(report.summaries("prefill-fp8"))
    assert (summary.mean, summary.goal_mean) == pytest.approx((1.3, 1.1))
    assert (summary.meets_floor, summary.meets_goal) == (True, False)
    assert "FA3* µs" in text_of(report)
    assert "* Not measured in this run" in text_of(report)


def test_a_partial_run_meets_no_floor():
    assert [summary.meets_floor for summary in report_of("gemm-fp8", [2] * 6).summaries("gemm-fp8")] == [None, True]


@pytest.mark.parametrize("loser", [OURS, "cuBLAS"])
def test_a_failure_is_shown_and_spoils_the_mean(loser):
    report = report_of("gemm-bf16", [2] * 10)
    report.rows[0].entries[loser] = Entry(failure="no [red]engine")
    assert {(summary.mean, summary.meets_floor) for summary in report.summaries("gemm-bf16")} == {(None, None)}
    assert f"{loser} failed on 8192x8192x8192: no [red]engine" in text_of(report)
    assert report.failed == (loser == OURS)


def test_redraw_gives_the_table_and_a_picture(tmp_path, capsys):
    report = report_of("gemm-bf16", [1.25] * 10)
    report.host.append(HostCost("warm gemm", "µs", floor=12, goal=6, value=7.0))
    report.save(tmp_path / "old.json")
    assert Report.load(tmp_path / "old.json") == report

    assert main(["bench", "--redraw", str(tmp_path / "old.json"), "--out", str(tmp_path / "new")]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["8192x8192x8192", "2000.0", "549.8", "2500.0", "1.250"] in lines
    assert ["warm", "gemm", "7.00", "µs", "12", "µs", "met", "6", "µs", "missed"] in lines
    assert (tmp_path / "new" / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"rows": [{"entries": 3}]}'])
def test_redraw_refuses_another_file(content, tmp_path, capsys):
    (tmp_path / "other.json").write_text(content)
    assert main(["bench", "--redraw", str(tmp_path / "other.json")]) == 1
    assert "is not a report" in capsys.readouterr().err


def test_a_run_writes_its_report(tmp_path, capsys):
    """On the GPU if there is one, and else on the CPU."""
    assert main(["bench", "--groups", "gemm-bf16", "--rows", "1x4096x", "--out", str(tmp_path)]) == 0
    saved = json.loads((tmp_path / "bench.json").read_text())
    (row,) = saved["rows"] + saved["cpu"]
    assert "1x4096x" in row["name"]
    assert ("times the CPU back end" in capsys.readouterr().out) == saved["machine"]["device"].startswith("CPU")
    assert (tmp_path / "bench.png").exists()


def test_an_unknown_row_is_refused(capsys):
    assert main(["bench", "--rows", "7x7x7"]) == 1
    assert "no row matches '7x7x7'" in capsys.readouterr().err


def test_input_sets_add_up_to_more_than_the_cache(monkeypatch):
    monkeypatch.setattr(contest, "INPUT_BYTES", 1 << 20)
    workloads = Gemm(256, 256, 256), Gemm(256, 256, 256, fp8=True), Gemm(1, 8, 8), Prefill(1, 1, 1, 8, 8)
    assert [len(Contest(workload, "cpu").inputs) for workload in workloads] == [4, 8, 64, 16]


@pytest.mark.parametrize("workload", SMALL, ids=str)
def test_only_right_answers_are_timed(workload, monkeypatch):
    monkeypatch.setattr(timing, "capture", lambda contestant: contestant)
    monkeypatch.setattr(timing, "take_turns", lambda replays: dict.fromkeys(replays, 1.0))
    monkeypatch.setattr(Contest, "peers", {"peer": [lambda: 1 / 0]})
    race = Contest(workload, "cpu")

    def spoiled(value):
        out = race.ours()[0]()
        out.view(-1)[-16:] = value
        return out

    entries = race.race({OURS: race.ours(), "hole": [lambda: spoiled(0)], "nan": [lambda: spoiled(math.nan)]})
    assert [name for name, entry in entries.items() if entry.microseconds] == [OURS]
    assert entries["hole"].failure.startswith("wrong result")
    assert entries["nan"].failure.startswith("wrong result")
    assert entries["peer"].failure.startswith("ZeroDivisionError")


@pytest.mark.gpu
@pytest.mark.parametrize("workload", SMALL, ids=str)
def test_every_contestant_finishes(workload):
    if isinstance(workload, Prefill) and workload.fp8:
        pytest.importorskip("cudnn")
    assert {entry.failure for entry in Contest(workload).race().values()} == {None}


@pytest.mark.gpu
def test_a_replay_rotates_through_the_input_sets():
    counts = torch.zeros(3, device="cuda")
    replay = timing.Replay([lambda count=count: count.add_(1) for count in counts], calls=7)
    counts.zero_()
    replay.microseconds()
    assert counts.tolist() == [3, 2, 2]
