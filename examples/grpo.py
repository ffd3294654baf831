"""Trains SmolLM2 with TRL's GRPO, on samebits and on the stock model, and plots both runs.

    pip install ".[trl]" matplotlib
    python examples/grpo.py

The task is to finish a sentence with the larger of two numbers. The plot shows each step's reward, and the largest gap
between the log-probability that a token had in the sampler and the one that it has in the trainer.
"""

import argparse
import operator
import random
import tempfile
from typing import Any

import torch
import trl
from datasets import Dataset
from matplotlib.figure import Figure

import samebits.trl
from samebits.trl import GAP


def task(size: int) -> Dataset:
    draw = random.Random(0)
    pairs = [draw.sample(range(10, 100), 2) for _ in range(size)]
    prompts = [f"The larger of {first} and {second} is" for first, second in pairs]
    return Dataset.from_dict({"prompt": prompts, "answer": [str(max(pair)) for pair in pairs]})


def reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The share of the characters that are those of the answer and a full stop."""
    pairs = zip(completions, answer, strict=True)
    return [sum(map(operator.eq, reply, f" {right}.")) / 4 for reply, right in pairs]


class StockTrainer(trl.GRPOTrainer):
    """TRL's own trainer. It only also notes the sampler's log-probabilities, which TRL drops, to log the gap."""

    def _generate_single_turn(self, *args: Any) -> Any:
        logits = []
        with self.model.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[:, -1])):
            completions, *_ = super()._generate_single_turn(*args)
        logprobs = (torch.stack(logits, 1).float() / self.temperature).log_softmax(-1)
        return (
            completions,
            [row[range(len(ids)), ids].tolist() for row, ids in zip(logprobs, completions, strict=True)],
            None,
        )

    def _get_per_token_logps_and_entropies(self, *args: Any, **options: Any) -> Any:
        self.scores = super()._get_per_token_logps_and_entropies(*args, **options)
        return self.scores

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        gaps = (self.scores[0] - inputs["sampling_per_token_logps"]).abs() * inputs["completion_mask"]
        self._metrics["train"][GAP].append(gaps.max().item())
        return loss


def train(trainer_class: type, options: argparse.Namespace) -> list[dict[str, float]]:
    """Each step's metrics. By TRL's defaults, the weights are FP32 and the passes run under BF16 autocast."""
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            num_generations=8,
            max_completion_length=4,
            learning_rate=1e-4,  # much smaller steps would leave most weights as they are in BF16
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = trainer_class(options.model, reward, config, task(options.steps * options.batch))
        trainer.train()
    return [step for step in trainer.state.log_history if "reward" in step]


def plot(runs: dict[str, list[dict[str, float]]], path: str) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"reward": "Mean reward", GAP: "Largest gap between sampler and trainer (nats)"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, steps in runs.items():
            axes.plot([step["step"] for step in steps], [step[metric] for step in steps], label=name)
        axes.set(title=title, xlabel="Step")
        axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=32, help="samples in a step: a multiple of 8")
    parser.add_argument("--plot", default="grpo.png")
    options = parser.parse_args()
    runs = {"samebits": train(samebits.trl.GRPOTrainer, options), "stock": train(StockTrainer, options)}
    plot(runs, options.plot)
    for name, steps in runs.items():
        rewards, gap = f"{steps[0]['reward']:.2f} to {steps[-1]['reward']:.2f}", max(step[GAP] for step in steps)
        print(f"{name}: the reward went from {rewards}, and the largest gap was {gap:.2g}")


if __name__ == "__main__":
    main()
