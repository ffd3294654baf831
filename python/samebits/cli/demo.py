"""Show that a model's logits keep their bits on samebits, and don't in the stock model."""

import argparse
import time
from typing import Any

from rich import box
from rich.table import Column, Table

from samebits import runtime
from samebits.cli.terminal import console

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Why is the sky blue? Answer in one sentence."
MOST_DISTANCE = 0.25  # rounding to BF16 or FP8 explains a few percent, and a router's near ties some more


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
    from samebits.check.model import continue_greedily, differences, scored_again
    from samebits.cli.models import batch_sizes, load_generator, load_tokenizer, patch_on

    out = console()
    device, place = _device()
    model, tokenizer = load_generator(args.model, stock=True), load_tokenizer(args.model)
    left = patch_on(model, device)
    out.print(f"{args.model} on {place}\n", style="dim")
    prompt = _encode(tokenizer, args.prompt).input_ids.to(device)
    out.print(args.prompt, style="bold", soft_wrap=True)

    def trial(label: str) -> tuple[Any, list[Any]]:
        with console(stderr=True).status(f"Running the {label} model"):
            continue_greedily(
                model, prompt[:, -2:] if device == "cpu" else prompt, 2
            )  # the timed call has nothing left to load
            continuation = continue_greedily(model, prompt, args.tokens)
            return continuation, differences(model, continuation, batch_sizes(device))

    ours, our_differences = trial("patched")
    out.print(tokenizer.decode(ours.sequence[0, prompt.shape[1] :], skip_special_tokens=True), soft_wrap=True)
    graph_speed = _graph_speed(model, prompt, args.tokens) if device != "cpu" and not left else None
    hf.unpatch(model)
    stock, stock_differences = trial("stock")

    columns = (Column(name, justify="right") for name in ("stock", "samebits"))
    table = Table("Logits that differ from one pass alone", *columns, box=box.SIMPLE_HEAD)
    for pair in zip(stock_differences, our_differences, strict=True):
        table.add_row(pair[0].setting, *(f"{each.differing:,} of {each.total:,}" for each in pair))
    table.add_section()
    table.add_row("Tokens a second, model.generate", *(f"{len(run.logits) / run.seconds:.1f}" for run in (stock, ours)))
    if graph_speed:
        table.add_row("Tokens a second, hf.generate", "", f"{graph_speed:.1f}")
    out.print(table)

    # The stock model scores our tokens, so that one different choice doesn't spoil the rest.
    theirs = scored_again(model, ours)
    distance = torch.dist(ours.logits, theirs) / theirs.norm()
    agreed = (ours.logits.argmax(1) == theirs.argmax(1)).sum()
    out.print(f"Distance from the stock model's logits: {distance:.2%} of their norm.")
    out.print(f"It ranks the same token first at {agreed} of {len(theirs)} steps.")
    if left:
        out.print(f"These stayed on PyTorch: {', '.join(left)}.", style="yellow")
    if not distance <= MOST_DISTANCE:
        raise RuntimeError(
            f"the logits are {distance:.0%} from the stock model's, and must be within {MOST_DISTANCE:.0%}"
        )
    if not left and any(each.differing for each in our_differences):
        raise RuntimeError("the patched model's logits did not keep their bits; please report it")
    return 0


def _graph_speed(model: Any, prompt: Any, tokens: int) -> float:
    """Of a second call, the graph's capture included."""
    from samebits import hf

    for _ in range(2):
        start = time.perf_counter()
        drawn = int(hf.generate(model, prompt, seeds=0, temperature=0.0, max_new_tokens=tokens).lengths)
    return drawn / (time.perf_counter() - start)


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
