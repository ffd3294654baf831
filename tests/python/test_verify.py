"""`samebits verify` and `hf.verify`: what is equal, what is caught, and which cause is named."""

import copy
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import samebits as sb
from hf_support import batch, publish_fp8
from samebits import hf, rollouts
from samebits.cli import main, verify
from samebits.cli.demo import DEFAULT_MODEL
from samebits.hf import verification
from verify_support import FAMILIES, SAMPLES, lines_of, save_with_tokenizer, seeded, written


def record(model, path, **options):
    ids, mask = batch("right", lengths=(5, 3, 1))
    options = {"temperature": [0.7, 1.0, 0.7], "max_new_tokens": 4} | options
    drawn = hf.generate(model, ids, attention_mask=mask, seeds=[1, 2, 3], **options)
    drawn.save(path, model)
    return drawn


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_with_tokenizer(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return hf.load(folder)


@pytest.fixture(scope="module")
def recorded(model, tmp_path_factory):
    record(model, path := tmp_path_factory.mktemp("recorded") / "rollouts.jsonl")
    return path


@pytest.fixture
def records(recorded):
    return lines_of(recorded)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rollouts.jsonl"


@pytest.fixture
def command(folder, capsys):
    """Gives the exit status, the lines of standard output, and standard error."""

    def run(path, *options, model=folder):
        capsys.readouterr()
        status = main(["verify", str(path), "--model", str(model), *options])
        out, errors = capsys.readouterr()
        return status, out.splitlines(), errors

    return run


def complaint(model, path, **options):
    with pytest.raises(AssertionError) as caught:
        hf.verify(model, path, **options)
    return str(caught.value)


def plain(records, *names):
    return [{name: x for name, x in each.items() if name not in ("samebits", *names)} for each in records]


def test_the_manuals_regression_test_records_on_one_device_and_asserts_on_the_cpu(
    folder, device, tmp_path, monkeypatch
):
    page = (Path(__file__).parents[2] / "docs" / "verify.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(code.replace(DEFAULT_MODEL, str(folder)).replace(".cuda()", f".to({device!r})"), names := {})
    names["test_the_model_still_has_its_recorded_bits"]()
    header = next(rollouts.read("rollouts.jsonl")).header
    expected = ("cpu", None) if device == "cpu" else (sb.runtime.target(0).arch, "9.0")
    assert (header.architecture, header.capability) == expected


@pytest.mark.parametrize(
    ("kind", "weight"),
    [("dense", "self_attn.v_proj.weight"), ("moe", "mlp.experts.down_proj"), ("hybrid", "linear_attn.out_proj.weight")],
)
def test_what_vllm_sampled_on_a_gpu_verifies_until_a_token_or_a_weight_changes(kind, weight, device, path):
    """tests/vllm/test_verify.py recorded these."""
    model, stored = hf.patch(seeded(FAMILIES[kind])).to(device), SAMPLES / f"vllm_{kind}.jsonl"
    assert {each.header.architecture for each in rollouts.read(stored)} == {"sm_90a"}
    assert hf.verify(model, stored) == 6

    short = lines_of(stored)[1]
    tokens = [*short["token_ids"][:-1], (short["token_ids"][-1] + 1) % 97]
    assert complaint(model, written(path, [short | {"token_ids": tokens}])).startswith("line 1: token 23 ")
    model.get_parameter(f"model.layers.0.{weight}").data.view(-1)[5] += 1 / 16
    assert "it was recorded with other weights" in complaint(model, written(path, [short]))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("format_1.jsonl", "16 log-probabilities of 2"),
        ("responses.jsonl", "37 log-probabilities of 14"),
        ("responses_0.36.jsonl", "37 log-probabilities of 14"),
    ],
)
def test_a_stored_file_verifies(name, counts, command):
    """`hf.generate` wrote the first on a GPU, and tests/vllm/record_responses.py the others."""
    status, out, _ = command(SAMPLES / name)
    if name == "format_1.jsonl" and sb.numerics_version != 3:  # it is never recorded again
        assert status == 0 or "it was recorded with numerics_version 3" in out[-2]
    else:
        assert (status, out) == (0, [f"Equal: all {counts} rollouts."])


def test_a_result_saves_each_row_without_padding(model, path, records):
    drawn = record(model, path, stop_tokens=records[0]["token_ids"][1], num_samples=2, temperature=[0.7, 0, 1])
    drawn.save(path, model, append=True)
    saved = list(rollouts.read(path))
    assert [len(each.prompt_ids) for each in saved] == [5, 5, 3, 3, 1, 1] * 2
    assert [len(each.token_ids) for each in saved] == drawn.lengths.tolist() * 2 != [4] * 12
    assert [each.temperature for each in saved[:6]] == [0.7, 0.7, 0, 0, 1, 1]
    assert hf.verify(model, path) == 12


@pytest.mark.parametrize(("kind", "format"), [("dense", "mxfp4"), ("moe", "fp8_128x128"), ("hybrid", None)])
def test_the_command_takes_the_type_and_the_format_from_the_header(kind, format, device, command, path, tmp_path):
    seeded(FAMILIES[kind]).save_pretrained(tmp_path)
    record(hf.load(tmp_path, dtype=torch.float16, quantize=format).to(device), path)
    status, out, errors = command(path, "--device", "cpu" if device == "cpu" else "gpu", model=tmp_path)
    assert (status, out) == (0, ["Equal: all 12 log-probabilities of 3 rollouts."])
    assert errors.endswith("Scoring 12 tokens...\n")


def test_a_quantized_checkpoint(command, path, tmp_path):
    publish_fp8(seeded("llama"), tmp_path)
    record(hf.load(tmp_path), path)
    assert command(path, "--device=cpu", model=tmp_path)[0] == 0


def test_without_a_header_an_fp16_checkpoint_runs_in_fp16_as_in_vllm(command, path, tmp_path):
    seeded("llama").half().save_pretrained(tmp_path)
    record(hf.load(tmp_path, dtype=torch.float16), path)
    assert command(written(path, plain(lines_of(path))), model=tmp_path)[0] == 0


def test_a_changed_token_and_a_changed_bit_are_named(command, records, path):
    token = records[0]["token_ids"][2] = (records[0]["token_ids"][2] + 1) % 97
    right = np.float32(records[2]["logprobs"][3])
    wrong = np.nextafter(right, np.float32(0))
    records[2]["logprobs"][3] = float(wrong)
    status, (first, second, *rest), _ = command(written(path, records))
    assert status == 1
    assert re.fullmatch(rf"line 1: token 2 \(id {token}, position 7\) has .*; 2 of 4 differ", first)
    assert re.fullmatch(rf"line 3: token 3 .* has {wrong!s} in the file and {right!s} here; 1 of 4 differ", second)
    assert rest == [
        "Likely cause, for line 1: the record was changed, or the model's config was. Its header matches this run.",
        "Different: 2 of 3 rollouts.",
    ]


def test_a_changed_token_of_a_prompt_is_caught(model, records, path):
    records[1]["prompt_ids"][0] += 1
    assert complaint(model, written(path, records)).startswith("line 2: token 0")


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.down_proj.weight"])
def test_a_changed_weight_is_caught_and_named(name, model, recorded):
    changed = copy.deepcopy(model)
    changed.get_parameter(name).data[3, 5] += 1 / 16
    assert "it was recorded with other weights" in complaint(changed, recorded)


def test_a_changed_weight_that_moves_no_bit_gives_a_warning(path, records):
    model = hf.patch(seeded("llama", tie_word_embeddings=False))
    record(model, path)
    model.model.embed_tokens.weight.data[0] = 1  # of the padding
    with pytest.warns(UserWarning, match="line 1 was recorded with other weights, although"):
        assert hf.verify(model, path) == 3


def test_the_stored_fingerprint_follows_the_weights_alone(model, device):
    """It is the same built or loaded, on any device, and for master weights that round to these."""
    masters = seeded("llama").float()
    masters.model.norm.weight.data *= 1 + 2**-12
    stored = next(rollouts.read(SAMPLES / "format_1.jsonl")).header.weights
    models = model, hf.patch(seeded("llama")).to(device), hf.patch(masters)
    assert [hf.header(each).weights for each in models] == [stored] * 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"numerics_version": 1, "version": "0.0.1"}, f"is {sb.numerics_version}; verify it with samebits 0.0.1"),
        ({"architecture": "sm_100a"}, "10.0 with the sm_100a kernels, and this is the CPU (as an H100). Their"),
        ({"architecture": "sm_89", "capability": "8.9"}, "Their tensor cores round differently"),
        ({"architecture": "sm_89", "capability": "9.0"}, "the record was changed"),
        ({"architecture": "sm_90a", "weights": None}, "the record was changed"),
        ({"dtype": "float16"}, "it was recorded with dtype=float16, and this model has bfloat16"),
        ({"quantize": "nvfp4", "weights": "other"}, "with quantize=nvfp4, and this model has None.\nDifferent"),
        ({"family": "qwen3"}, "it was recorded with family=qwen3, and this model has llama"),
    ],
)  # fmt: skip
def test_a_header_names_the_cause_but_is_no_difference(change, cause, model, records, path, recwarn):
    records[1]["samebits"] |= change
    assert hf.verify(model, written(path, records)) == 3
    records[1]["logprobs"][0] -= 1
    assert cause in complaint(model, written(path, records))


def test_the_portable_back_end_on_an_h100_is_a_cause_only_for_fp8(folder, records, path):
    records[1]["samebits"] |= {"architecture": "sm_80", "capability": "9.0", "quantize": "fp8_row", "weights": None}
    model = hf.load(folder, quantize="fp8_row")
    assert "portable back end multiplies FP8" in complaint(model, written(path, records[1:2]))


def test_the_options_override_the_header(command, recorded):
    status, out, _ = command(recorded, "--quantize=fp8_row", "--dtype=float16")
    assert status == 1
    assert [line.rpartition(" ")[2] for line in out[3:5]] == ["float16.", "fp8_row."]


def test_the_temperature_of_records_that_have_none(model, records, path):
    written(path, plain(records[:1], "temperature"))
    assert "unknown, since it has no header" in complaint(model, path)
    assert hf.verify(model, path, temperature=0.7) == 1


def test_log_probabilities_that_ignore_the_temperature_are_recognized(model, records, path):
    assert "vLLM's ignore the temperature" in complaint(model, written(path, [records[1] | {"temperature": 0.7}]))


def test_digits_beyond_fp32_may_go_and_fewer_are_recognized(model, records, path):
    def printed(convert):
        return written(path, [each | {"logprobs": list(map(convert, each["logprobs"]))} for each in records])

    assert hf.verify(model, printed(lambda x: float(str(np.float32(x))))) == 3
    assert "were rounded to 4 decimals" in complaint(model, printed(lambda x: round(x, 4)))


def test_a_sample_in_small_batches_with_progress(command, records, path, monkeypatch):
    monkeypatch.setitem(verification._BATCH_TOKENS, "cpu", 8)
    monkeypatch.setattr(verify, "_LOG_SECONDS", 0)
    status, out, errors = command(written(path, records * 3), "--sample=4", "--seed=5", "--device=cpu")
    assert (status, out) == (0, ["Equal: all 16 log-probabilities of 4 rollouts, in a sample from 9."])
    assert re.findall(r"(\d+) of 16 tokens, with about", errors) == ["4", "8", "12", "16"]


def test_a_terminals_bar_stays_out_of_the_results(command, records, path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    records[0]["logprobs"][0] = 0
    status, out, errors = command(written(path, records))
    assert (status, len(out), "12/12" in errors, "line 1" in errors) == (1, 3, True, False)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "has no log-probabilities, so there is nothing to check"),
        ('\ufeff\n[]{"choices": []}{"prompt_ids": [1], "token_ids": [], "logprobs": []}', [], "nothing to check"),
        ('{"prompt_ids": [1], "token_ids": [97], "logprobs": [0]}', [], "line 1: it has the token 97, and the model's"),
        ('{"error": "\\u001b[2J[red]x\\nEqual"}', [], r'answered with an error: "\u001b[2J[red]x\nEqual"'),
        (None, ["--sample=0"], "the sample's size is 0"),
        (None, ["--temperature=nan"], "the temperature is NaN"),
        (None, ["--quantize=int3"], "int3"),
        (None, [f"--model={Path(__file__).parent}"], "has no config.json"),
    ],
)
def test_bad_input_has_status_2(text, options, message, command, recorded, path):
    shutil.copy(recorded, path) if text is None else path.write_text(text, encoding="utf-8")
    status, out, errors = command(path, *options)
    assert (status, out) == (2, [])
    assert message in errors.splitlines()[-1]


def test_a_missing_file_has_status_2(command, path):
    assert command(path) == (2, [], f"samebits verify: [Errno 2] No such file or directory: '{path}'\n")


def test_chunked_prompts_are_refused_before_the_file_is_touched(path):
    path.write_text("kept")
    with pytest.raises(ValueError, match="gdn='chunked'"):
        record(hf.patch(seeded("qwen3_next"), gdn="chunked"), path, max_new_tokens=1)
    assert path.read_text() == "kept"
