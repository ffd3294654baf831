"""The vLLM plugin. vLLM keeps the scheduler, the cache and the server, and `samebits.nn` computes. See docs/vllm.md."""

import os


def register() -> None:
    """vLLM calls this in each of its processes. Without `SAMEBITS_VLLM=1` it changes nothing."""
    if (value := os.environ.get("SAMEBITS_VLLM", "")) not in ("", "0", "1"):
        raise ValueError(f"SAMEBITS_VLLM is {value!r}; it must be 0 or 1")
    if value == "1":
        from samebits.vllm import options

        options.install()
