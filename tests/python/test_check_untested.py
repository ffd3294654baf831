"""`samebits check` on a GPU whose kernels have never been run. The CPU, and planted trials, stand in for one."""

import json
import os
import time
from dataclasses import replace
from functools import partial

import pytest

import samebits as sb
from samebits import check, runtime
from samebits.check import Finding, Trial, isolated, untested
from samebits.cli import check as command
from samebits.cli import main


def planted(*names):
    errors = []  # as on a GPU, an error lasts for the life of the process

    def fault():
        errors.append("illegal instruction")
        raise RuntimeError(errors[0])

    runs = {
        "passes": lambda: Finding(not errors, "fine"),
        "misses": lambda: Finding(False, "far off"),
        "refuses": lambda: runtime.gdn_prefill_kernels(*2 * [(1, 8, 2, 128)], "bfloat16", "float32", arch="sm_100a"),
        "faults": fault,
        "dies": lambda: os._exit(3),
        "hangs": lambda: time.sleep(600),
    }
    return [Trial("gemm", name, "BF16", runs[name]) for name in names]


def passes_and_misses(index):
    return planted("passes", "misses")


def test_a_trial_that_faults_dies_or_hangs_costs_no_other():
    names = "faults", "passes", "dies", "refuses", "misses", "hangs"
    outcomes = list(isolated.run(partial(planted, *names), timeout=3))
    assert [outcome.verdict for outcome in outcomes] == ["failed", "ok", "failed", "refused", "missed", "timed out"]
    assert tuple(outcome.promise for outcome in outcomes) == names
    assert "illegal instruction" in outcomes[0].detail
    assert "gdn_prefill" in outcomes[3].detail


@pytest.fixture
def b200(monkeypatch):
    gpu = runtime.GpuInfo(0, "Some B200", 10, 0, 148, 1 << 37, False)
    info = replace(runtime.info(), driver=runtime.DriverInfo("13.0", (gpu,), ""))
    monkeypatch.setattr(runtime, "info", lambda: info)
    monkeypatch.setattr(command, "_torch_has_cuda", lambda: True)


def test_the_command_writes_a_report(b200, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(untested, "on_gpu", passes_and_misses)
    path = tmp_path / "report.json"
    assert main(["check", "--device", "gpu", "--report", str(path)]) == 1
    out = capsys.readouterr().out
    assert "1 of 2 checks missed." in out
    assert "never been run" in out
    report = json.loads(path.read_text())
    assert report["driver"]["gpus"][0]["name"] == "Some B200"
    assert [(row["gpu"], row["verdict"], row["detail"]) for row in report["trials"]] == [
        (0, "ok", "fine"),
        (0, "missed", "far off"),
    ]


def test_info_names_the_opt_in(b200, capsys):
    assert main(["info"]) == 0
    assert "never run: see `samebits check`" in capsys.readouterr().out


@pytest.mark.parametrize("timeout", ["0", "nan"])
def test_a_timeout_must_be_positive(timeout, capsys):
    assert main(["check", "--timeout", timeout]) == 1
    assert "--timeout" in capsys.readouterr().err


def test_the_gemms_trials_pass_when_it_is_right_and_only_then(monkeypatch):
    class NotTheCpu:
        name, run = "GPU", check.Cpu().run

    monkeypatch.setattr(untested, "SHAPE", (40, 48, 176))
    trials = untested.trials(NotTheCpu())
    assert not [trial for trial in trials if "replayable" in trial.promise]
    own = [trial for trial in trials if trial.promise.startswith("accurate in pairs")]
    assert {trial.run().passed for trial in own} == {True}
    gemm = sb.gemm
    monkeypatch.setattr(sb, "gemm", lambda *operands, **options: gemm(*operands, **options) * 1.002)
    assert {trial.run().passed for trial in own} == {False}


def test_a_model_is_not_checked_or_precompiled_for_it(b200, capsys):
    assert main(["check", "--device", "gpu", "--model", "any"]) == 1
    assert "without --model" in capsys.readouterr().err
    assert main(["precompile", "--arch", "sm_100a", "--model", "any"]) == 1
    assert "only for sm_90a" in capsys.readouterr().err
