"""`record_responses.py FOLDER` saves real answers of `vllm serve` there, on any device.

tests/data/rollouts has those of vLLM 0.26, and responses_0.36.jsonl from that version. Record them again after raising
`numerics_version`.
"""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import conftest  # noqa: F401 (it sets up the environment and the path)
from verify_support import save_with_tokenizer

BOTH = {"model": "tiny", "max_tokens": 3, "seed": 0, "return_token_ids": True}
COMPLETION = BOTH | {"prompt": "é1 é2 é3", "logprobs": 0}
CHAT = BOTH | {"messages": [{"role": "user", "content": "é4 é5"}], "logprobs": True}
ACCEPTED = [
    COMPLETION | {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 1.0},
    COMPLETION | {"prompt": [[5], [6, 7]], "n": 2, "logprobs": 2},
    COMPLETION | {"echo": True, "temperature": 0},
    COMPLETION | {"echo": True, "max_tokens": 0},
    COMPLETION | {"prompt_logprobs": 1, "logit_bias": {9: 100}, "stop": "é9"},
    CHAT,
    CHAT | {"n": 2, "top_logprobs": 1, "prompt_logprobs": 0, "temperature": 1.3},
]
REFUSED = {
    "completion without ids": COMPLETION | {"return_token_ids": False},
    "completion without logprobs": COMPLETION | {"logprobs": None},
    "chat without either": CHAT | {"logprobs": False, "return_token_ids": False},
    "streamed completion": COMPLETION | {"stream": True, "max_tokens": 2},
    "streamed chat": CHAT | {"stream": True, "max_tokens": 1},
    "unknown model": COMPLETION | {"model": "other"},
}


def ask(port, request):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    route = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    connection.request("POST", route, json.dumps(request), {"Content-Type": "application/json"})
    return connection.getresponse().read().decode()


def record(model, out):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--served-model-name=tiny"]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=64", "--max-num-seqs=4"]
    command += ["--max-num-batched-tokens=8", "--kv-cache-memory-bytes=16777216", "--gpu-memory-utilization=0.1"]
    command += [] if torch.cuda.is_available() else ["--enforce-eager"]
    log = Path(model, "log")
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-3000:]
                time.sleep(0.2)
            with ThreadPoolExecutor(len(ACCEPTED)) as pool:
                answers = list(pool.map(lambda request: ask(port, request), ACCEPTED))
            refused = {name: ask(port, request) for name, request in REFUSED.items()}
            (out / "responses.jsonl").write_text("\n".join([*answers, ""]), encoding="utf-8")
            (out / "refused.json").write_text(json.dumps(refused, indent=1) + "\n")
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_with_tokenizer(folder)
        record(folder, Path(sys.argv[1]))
