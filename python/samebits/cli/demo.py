"""Run a Hugging Face model on samebits, and compare it with the stock model."""

import argparse
from typing import Any

from samebits import runtime
from samebits.cli.precompile import compile_all
from samebits.cli.terminal import console

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Why is the sky blue? Answer in one sentence."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=DEFAULT_PROMPT, metavar="PROMPT")
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=32, metavar="N", help="the most to generate; default: 32")


def run(args: argparse.Namespace) -> int:
    if not args.prompt.strip():
        raise ValueError("the prompt is empty")
    if args.tokens < 1:
        raise ValueError(f"--tokens is {args.tokens}, but must be at least 1")

    import torch

    from samebits import hf
    from samebits.cli.models import load_generator

    out = console()
    device, place = _device()
    model, tokenizer = load_generator(args.model)
    if device != "cpu":
        compile_all(hf.model_kernels(model))
    hf.patch(model).to(device)
    out.print(f"{args.model} in BF16 on {place}, with its linear layers and attention on samebits\n", style="dim")

    inputs = _encode(tokenizer, args.prompt).to(device)
    prompt_tokens = inputs.input_ids.shape[1]
    out.print(_printable(args.prompt), style="bold", soft_wrap=True)
    with console(stderr=True).status("Generating"), torch.no_grad():
        greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": args.tokens}
        result = model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
        # The stock model scores the same tokens, so that one different choice doesn't spoil the rest.
        stock = hf.unpatch(model)(result.sequences[:, :-1]).logits[0, prompt_tokens - 1 :].float()
    ours = torch.cat(result.logits)

    continuation = tokenizer.decode(result.sequences[0, prompt_tokens:], skip_special_tokens=True)
    out.print(_printable(continuation), soft_wrap=True)
    distance, agreed = (ours - stock).norm() / stock.norm(), (ours.argmax(1) == stock.argmax(1)).sum()
    out.print(f"\nDistance from the stock model's logits: {distance:.2%} of their norm.")
    out.print(f"It ranks the same token first at {agreed} of {len(ours)} steps.")
    return 0


def _device() -> tuple[str, str]:
    """PyTorch's name for where the model runs, and ours."""
    import torch

    gpus = runtime.info().driver.gpus
    for gpu in gpus:
        if gpu.supported and torch.cuda.is_available():
            return f"cuda:{gpu.index}", gpu.name
    if not gpus:
        return "cpu", "the CPU"
    why = "this PyTorch can't use" if gpus[0].supported else "samebits has no kernels for"
    return "cpu", f"the CPU ({why} the {gpus[0].name})"


def _encode(tokenizer: Any, prompt: str) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)


def _printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
