"""`vllm serve` as a user starts it, with real weights, under concurrent requests from the `openai` client."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from transformers import AutoTokenizer

from engines import DEVICE, generated
from samebits import hf
from samebits.cli.demo import DEFAULT_MODEL

TEXTS = "The capital of France is", "One, two,", "Water boils at"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A client, and the path of the server's log."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("server") / "log"
    command = [Path(sys.executable).with_name("vllm"), "serve", DEFAULT_MODEL, "--host=127.0.0.1", f"--port={port}"]
    command += [
        "--max-model-len=64",
        "--max-num-seqs=4",
        "--max-num-batched-tokens=8",
        *["--enforce-eager"] * (DEVICE == "cpu"),
    ]
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_USE_V2_MODEL_RUNNER"}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()[-3000:]
            assert time.monotonic() < deadline
            time.sleep(1)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"), log
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_concurrent_requests_have_the_bits_of_hf(server):
    client, log = server
    model, tokenizer = hf.load(DEFAULT_MODEL).to(DEVICE), AutoTokenizer.from_pretrained(DEFAULT_MODEL)

    def complete(seed):
        extra = {"return_token_ids": True, "ignore_eos": True}
        options = {"max_tokens": 4, "seed": seed, "logprobs": 0, "temperature": 1.0, "extra_body": extra}
        (choice,) = client.completions.create(model=DEFAULT_MODEL, prompt=TEXTS[seed], **options).choices
        return choice.token_ids, choice.logprobs.token_logprobs

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(complete, range(3)))
    assert results == [generated(model, tokenizer(text).input_ids, seed, 4) for seed, text in enumerate(TEXTS)]
    assert " is on for llama" in log.read_text()


def test_saved_responses_verify(server, tmp_path):
    options = {"model": DEFAULT_MODEL, "max_tokens": 2, "temperature": 0.7, "extra_body": {"return_token_ids": True}}
    completion = server[0].completions.create(prompt=TEXTS[1], logprobs=0, echo=True, **options)
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": "Hi"}]
    chat = server[0].chat.completions.create(messages=messages, logprobs=True, **options)
    (path := tmp_path / "responses").write_text(f"{completion.model_dump_json()}\n{chat.to_json()}", encoding="utf-8")
    assert hf.verify(hf.load(DEFAULT_MODEL), path) == 3


def test_structured_output(server):
    extra = {"structured_outputs": {"choice": ["Lyon", "Nice"]}}
    answer = server[0].completions.create(model=DEFAULT_MODEL, prompt=TEXTS[0], seed=0, extra_body=extra)
    assert answer.choices[0].text in ("Lyon", "Nice")
