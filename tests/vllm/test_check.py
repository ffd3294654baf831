"""`samebits check --engine vllm`."""

from engines import saved
from samebits.cli import main
from samebits.vllm import sampling


def test_it_passes_and_finds_a_planted_fault(tmp_path, monkeypatch, capfd):
    command = ["check", "--engine", "vllm", "--model", saved(tmp_path, "qwen3_moe")]
    assert main(command) == 0
    assert "All 3 checks passed" in capfd.readouterr().out
    exact = sampling.token_logprobs
    monkeypatch.setattr(sampling, "token_logprobs", lambda *args: exact(*args) * (1 + 2**-23))
    assert main(command) == 1
    assert "2 of 3 checks missed" in capfd.readouterr().out
