"""Files of rollouts: the stored format, files as people save them, vLLM's responses, and writing that fails."""

import codecs
import errno
import gzip
import io
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from samebits import rollouts
from samebits.rollouts import Rollout, hardware, values
from samebits.rollouts.selection import Selection
from verify_support import SAMPLES, lines_of, written

RECORD = {"prompt_ids": [1, 2], "token_ids": [3], "logprobs": [-0.5]}
LINE = json.dumps(RECORD).encode() + b"\n"
ROLLOUT = Rollout([1, 2], [3], [-0.5])
HEADER = lines_of(SAMPLES / "format_1.jsonl")[0]["samebits"]
RESPONSES = lines_of(SAMPLES / "responses.jsonl")
REFUSED = json.loads((SAMPLES / "refused.json").read_text())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rollouts.jsonl"


def read(path, data):
    path.write_bytes(data)
    return list(rollouts.read(path))


def test_the_first_format_is_read_and_written_as_it_was_stored(path):
    """Never record that file again: users hold such files."""
    first, second = rollouts.read(SAMPLES / "format_1.jsonl")
    assert (first.prompt_ids, len(first.token_ids), first.temperature, second.place) == ([1, 2, 3], 8, 0.7, "line 2")
    assert (first.header.family, first.header.dtype, first.header.quantize) == ("llama", "bfloat16", None)
    rollouts.write(path, [first, second])
    assert path.read_bytes() == (SAMPLES / "format_1.jsonl").read_bytes()


def header_on(architecture, capability=None):
    return rollouts.Header("0.1.0", 3, architecture, "llama", "bfloat16", None, None, capability)


def test_a_gpus_capability_is_stored(path):
    rollout = rollouts.Rollout([1], [2], [-0.5], header=header_on("sm_86", "8.7"))
    rollouts.write(path, [rollout])
    assert list(rollouts.read(path)) == [rollout]


@pytest.mark.parametrize(
    ("then", "now", "fp8", "cause"),
    [
        (("sm_90a",), ("cpu",), True, None),
        (("sm_90a",), ("sm_90a", "9.0"), True, None),
        (("sm_100a",), ("sm_100a", "10.0"), True, None),
        (("sm_80", "9.0"), ("sm_89", "9.0"), True, None),
        (("sm_80", "9.0"), ("cpu",), False, None),
        (("sm_80", "9.0"), ("sm_90a", "9.0"), True, "multiplies FP8 in its own way"),
        (("sm_80", "8.0"), ("sm_80", "9.0"), False, "round differently"),
        (("sm_80", "8.0"), ("sm_89", "8.9"), False, "not known to round alike"),
        (("sm_120", "12.0"), ("cpu",), False, "not known to round alike"),
        (("sm_100a",), ("sm_100", "10.0"), False, "back ends are not known to share"),
    ],
)
def test_the_tensor_core_and_the_back_end_are_told_apart(then, now, fp8, cause):
    found = hardware.likely_cause(header_on(*then), header_on(*now), multiplies_fp8=fp8)
    assert cause in found if cause else found is None


def test_unknown_keys_are_ignored(path):
    record = RECORD | {"reward": 1, "choices": ["a"], "error": "none", "samebits": HEADER | {"later": []}}
    (rollout,) = rollouts.read(written(path, [record]))
    assert (rollout.logprobs, rollout.header.family) == ([-0.5], "llama")


def pretty(lines):
    return [json.dumps(json.loads(line), indent=2, ensure_ascii=False).encode() for line in lines]


SAVED_AS = {
    "a byte-order mark": lambda lines: codecs.BOM_UTF8 + b"\n".join(lines),
    "CRLF": lambda lines: b"\r\n".join([*lines, b""]),
    "blank lines": lambda lines: b"\n \t\n\r\n".join([b"", *lines, b""]),
    "files joined": lambda lines: b"".join(codecs.BOM_UTF8 + line + b"\r\n" for line in lines),
    "files without a last newline joined": lambda lines: b"".join(codecs.BOM_UTF8 + line for line in lines),
    "pretty-printed": lambda lines: b"\n".join(pretty(lines)).replace(b"\n", b"\r\n"),
    "pretty-printed and joined": lambda lines: b"".join(pretty(lines)),
    "an array": lambda lines: b"[\n" + b",\n".join(pretty(lines)) + b"]",
}


@pytest.mark.parametrize("sample", ["format_1.jsonl", "responses.jsonl"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it(form, sample, path):
    lines = (SAMPLES / sample).read_bytes().splitlines()
    assert read(path, SAVED_AS[form](lines)) == list(rollouts.read(SAMPLES / sample))


def test_brackets_and_line_separators_in_a_string_are_text(path):
    line = json.dumps(RECORD | {"text": '{[\\"{ \u2028\x85\\'}, ensure_ascii=False).encode()
    found = read(path, b"\n".join([line, b"", *pretty([line]), line + line]))
    assert [(each, each.place) for each in found] == [(ROLLOUT, f"line {number}") for number in (1, 3, 16, 16)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LINE.decode().encode("utf-16"), "it is not UTF-8 (byte 1 is 0xff)"),
        (LINE.decode().encode("utf-16-le"), "there is a NUL byte near line 3, column 2, as in UTF-16"),
        (LINE.decode().encode("utf-16-be"), "there is a NUL byte near line 3, column 1"),
        ('{"text": "é"}'.encode("cp1252"), "it is not UTF-8 (byte 11 is 0xe9)"),
        (gzip.compress(LINE), "it is not UTF-8 (byte 2 is 0x8b); save the file as uncompressed UTF-8"),
        (LINE[:-6], "it is not valid JSON"),
        (LINE[:20], "the file ends inside the value that starts here, so it was cut short"),
        (LINE[:5], "the file ends inside the value"),
        (LINE[:20] + b"\n" + LINE, "it is not valid JSON: Expecting ',' delimiter at line 4, column 1"),
        (b"\x1b[2J[red]\n", r'it is not valid JSON: Expecting value at line 3, column 1, which has "\u001b[2J[red]"'),
        (b"[" * 100_000, "its JSON is nested too deeply"),
        (b"7\n", "it holds 7; it must hold a record or a response"),
    ],
    ids=lambda x: x[:24] if isinstance(x, str) else "",
)
def test_damage_is_named_with_its_line(data, message, path):
    with pytest.raises(ValueError, match=re.escape(f"{path}, line 3: {message}")):
        read(path, LINE + b"\n" + data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": ...}, 'the record has no logprobs; its keys are ["prompt_ids", "token_ids"]'),
        ({"logprobs": [-1, -2]}, "there are 2 logprobs for 1 token_ids"),
        ({"logprobs": [float("nan")]}, "logprobs[0] is NaN; a log-probability must be a finite number"),
        ({"logprobs": [-(10**400)]}, "logprobs[0] is -1000"),
        ({"logprobs": [None]}, "logprobs[0] is null"),
        ({"logprobs": ["-0.5"]}, 'logprobs[0] is "-0.5"'),
        ({"prompt_ids": []}, "prompt_ids is empty"),
        ({"prompt_ids": "Hello"}, 'prompt_ids is "Hello"; it must be a list'),
        ({"prompt_ids": [1, -100]}, "prompt_ids[1] is -100; a token must be an integer of at least 0"),
        ({"token_ids": [3.5]}, "token_ids[0] is 3.5"),
        ({"token_ids": [True]}, "token_ids[0] is true"),
        ({"temperature": -1}, "temperature is -1; it must be a finite number of at least 0"),
        ({"samebits": 1}, "the header, 'samebits', is 1; it must be an object"),
        ({"samebits": {"format_version": 2}, "logprobs": ...}, "format_version is 2, and this samebits reads 1; upg"),
        ({"samebits": HEADER | {"dtype": "float32"}}, 'the header\'s dtype is "float32"; it must be bfloat16 or'),
        ({"samebits": HEADER | {"capability": 9.0}}, "the header's capability is 9.0; it must be a string such as"),
        ({"samebits": HEADER | {"numerics_version": "3"}}, 'the header\'s numerics_version is "3"'),
        ({"samebits": HEADER | {"family": "a\nEqual"}}, r"""the header's family is "a\nEqual"; it must be a short"""),
    ],
    ids=lambda x: x[:24] if isinstance(x, str) else "",
)
def test_a_bad_record_is_named_with_its_line(change, message, path):
    record = {name: value for name, value in (RECORD | change).items() if value is not ...}
    with pytest.raises(ValueError, match=re.escape(f"line 2: {message}")):
        list(rollouts.read(written(path, [RECORD, record])))


@pytest.mark.parametrize(("rest", "message"), [(b" ", "the line is"), (b"[\n", "the value that starts here is never")])
def test_what_is_too_long_is_refused_before_its_end(rest, message, monkeypatch):
    monkeypatch.setattr(values, "MOST_BYTES", 1000)
    file = io.BytesIO(LINE[:-1].ljust(999) + b"\n" + rest * 5000)
    with pytest.raises(ValueError, match=f"line 2: {message}.* longer than"):
        list(values.values(file))
    assert file.tell() == 2001


def test_the_rollouts_of_real_responses():
    found = {each.place: each for each in rollouts.read(SAMPLES / "responses.jsonl")}
    assert list(found) == [
        "line 1", *(f"line 2, choice {i}" for i in range(4)), "line 3, prompt", "line 3", "line 4, prompt",
        "line 5, prompt", "line 5", "line 6", "line 7, prompt", "line 7, choice 0", "line 7, choice 1",
    ]  # fmt: skip
    assert (found["line 2, choice 2"].prompt_ids, found["line 7, choice 1"].prompt_ids) == ([6, 7], [1, 4, 5, 2])
    assert found["line 3, prompt"] == found["line 4, prompt"] == found["line 5, prompt"]
    assert (found["line 3, prompt"].temperature, found["line 3"].temperature) == (1, None)


def test_the_results_of_a_batch_job(path):
    jobs = [{"custom_id": "a", "response": {"status_code": 200, "body": each}, "error": None} for each in RESPONSES]
    assert list(rollouts.read(written(path, jobs))) == list(rollouts.read(SAMPLES / "responses.jsonl"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("completion without ids", 'the response has no token ids; request it with "return_token_ids": true$'),
        ("completion without logprobs", 'the response has no log-probabilities; request it with "logprobs": 0$'),
        ("chat without either", '.* request it with "return_token_ids": true and "logprobs": true$'),
        ("streamed completion", '.* of a streamed response; request it without "stream"'),
        ("streamed chat", '.* of a streamed response; request it without "stream"'),
        ("unknown model", 'the server answered with an error: "The model `other` does not exist'),
    ],
)
def test_a_response_that_cannot_be_checked_names_the_request(name, message, path):
    for text in REFUSED[name], REFUSED[name].replace("data: ", ""):  # as `curl` saves a stream, and as a client does
        with pytest.raises(ValueError, match=f"line 1: {message}"):
            read(path, text.encode())


def test_no_damage_to_a_response_escapes_as_another_error(path):
    def damaged(value):
        yield from (None, "x", [], {}, [[]])
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        for key in (key for key in keys if key not in ("top_logprobs", "usage", "bytes", "tokens", "text_offset")):
            for each in damaged(value[key]):
                (copy := value.copy())[key] = each
                yield copy

    messages = []
    for response in (each for index in (2, 6) for each in damaged(RESPONSES[index])):
        try:
            list(rollouts.read(written(path, [response])))
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert all(", line 1" in message for message in messages)


def numbered(path, count):
    return written(path, [RECORD | {"token_ids": [index]} for index in range(count)])


def chosen(path, *args):
    with Selection(path, *args) as selection:
        return [each.token_ids[0] for each in selection]


def test_a_seed_decides_the_sample(path):
    assert chosen(numbered(path, 50), 4, 0) == [6, 34, 38, 44] != chosen(path, 4, 1)
    assert chosen(path, 51) == chosen(path) == list(range(50))


def test_a_bad_line_outside_the_sample_is_named(path):
    path.write_bytes(LINE * 20 + b"{}\n")
    with pytest.raises(ValueError, match="line 21"):
        chosen(path, 1)


def test_a_pipe_is_read(path):
    os.mkfifo(path)
    threading.Thread(target=numbered, args=(path, 3), daemon=True).start()
    assert chosen(path) == [0, 1, 2]


def test_appending_ends_an_open_line_and_keeps_every_writers_records(path):
    path.write_bytes(LINE[:-1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: rollouts.write(path, [ROLLOUT] * 300, append=True), range(4)))
    assert lines_of(path) == [RECORD] * 1201


@pytest.mark.parametrize("append", [False, True])
def test_a_failed_write_leaves_the_file_as_it_was(append, path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(LINE)
    with pytest.raises(ValueError, match="2 logprobs"):
        rollouts.write(path, (Rollout([1], [2], [-1.0] * count) for count in (1, 2)), append=append)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left on device: '{path}'"):
        rollouts.write(path, [ROLLOUT] * 2, append=append)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (LINE, [path])


def test_writing_keeps_a_link_and_a_mode_and_spares_a_pipe(path):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    path.touch(0o600)
    link.symlink_to(path)
    rollouts.write(link, [ROLLOUT])
    assert (link.is_symlink(), path.stat().st_mode & 0o777, lines_of(path)) == (True, 0o600, [RECORD])
    os.mkfifo(pipe)
    with pytest.raises(ValueError, match="is not a regular file"):
        rollouts.write(pipe, [ROLLOUT])
