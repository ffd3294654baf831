"""Shards prompts over ranks. The results have the same bits for any number of them.

torchrun --standalone --nproc-per-node 2 examples/sharded_generate.py HuggingFaceTB/SmolLM2-135M "Once" "The sea"
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from samebits import hf

Completion = tuple[list[int], list[float]]  # the new tokens and their log-probabilities


def generate_sharded(model: PreTrainedModel, prompts: list[list[int]], max_new_tokens: int) -> list[Completion]:
    """Every rank passes all the prompts, continues its share of them, and gets all the completions."""
    mine = range(dist.get_rank(), len(prompts), dist.get_world_size())
    done: dict[int, Completion] = {}
    if mine:
        rows = [torch.tensor(prompts[index]) for index in mine]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        # A seed belongs to the prompt, and not to the rank or to the place in its batch.
        new = hf.generate(
            model, ids.clamp(min=0), attention_mask=ids >= 0, seeds=list(mine), max_new_tokens=max_new_tokens
        )
        for index, tokens, logprobs, length in zip(mine, new.tokens, new.logprobs, new.lengths, strict=True):
            done[index] = tokens[:length].tolist(), logprobs[:length].tolist()

    shares: list[dict[int, Completion]] = [{} for _ in range(dist.get_world_size())]
    dist.all_gather_object(shares, done)
    return [shares[index % len(shares)][index] for index in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_args()

    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("gloo")  # only Python lists travel
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = hf.patch(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device))
    completions = generate_sharded(model, tokenizer(arguments.prompts).input_ids, arguments.max_new_tokens)
    if dist.get_rank() == 0:
        for prompt, (tokens, logprobs) in zip(arguments.prompts, completions, strict=True):
            print(f"{sum(logprobs)!r}\t{prompt + tokenizer.decode(tokens)!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
