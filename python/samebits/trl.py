"""TRL's GRPO trainer, with one log-probability in the sampler and the trainer. See docs/training.md."""

import inspect
import os
import warnings
from typing import Any

import torch
import trl
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from samebits import hf
from samebits.hf import patching, weights
from samebits.hf.wrappers import unwrapped

# The methods of TRL's trainer that ours replaces or surrounds, and the parameters that it takes by position.
_OVERRIDDEN = {
    "_generate_single_turn": ["self", "prompt_ids"],
    "_get_per_token_logps_and_entropies": ["self", "model", "input_ids", "attention_mask", "logits_to_keep"],
    "_compute_loss": ["self", "model", "inputs"],
}
# Options of `GRPOConfig`, each with the value that is neutral.
_REFUSED = {
    "cast_lm_head_to_fp32": False,
    "use_liger_kernel": False,
    "use_transformers_continuous_batching": False,
    "torch_compile": False,
    "deepspeed": None,
    "neftune_noise_alpha": None,
    "repetition_penalty": 1.0,
}
_REFUSED_WITHOUT_VLLM = {"generation_kwargs": None, "cache_implementation": None}
# vLLM's log-probabilities follow these, and the trainer's don't.
_REFUSED_WITH_VLLM = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "vllm_structured_outputs_regex": None}
GAP = "sampling/sampling_logp_difference/max"


class SamplerMismatchWarning(UserWarning):
    """The sampler's log-probabilities are not the trainer's."""


def _refusal(what: str) -> ValueError:
    return ValueError(f"samebits.trl does not support {what}")


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """It takes the arguments of `trl.GRPOTrainer`, and patches the policy and the reference model.

    It samples through `hf.generate`, or with `use_vllm=True` through the vLLM plugin, and scores through `hf.logprobs`.
    """

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        _check_trl()
        uses_vllm = args is not None and args.use_vllm
        if args is not None:
            _check_options(args)
        if not isinstance(model, str):
            _patch(unwrapped(model), uses_vllm)  # which refuses a model before anything is built around it
        if uses_vllm and args.vllm_mode == "colocate":
            os.environ["SAMEBITS_VLLM"] = "1"
        super().__init__(model, reward_funcs, args, *others, **options)
        if self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2):
            raise _refusal("DeepSpeed or FSDP1; use DDP or FSDP2")
        for each in filter(None, (self.model, self.ref_model)):
            inner = unwrapped(each)
            for name in "forward", "_original_forward":  # TRL's own head
                vars(inner).pop(name, None)
            _patch(inner, uses_vllm)
        self._newest_logprobs = torch.empty(0)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *others: Any, **options: Any) -> Any:
        if self.use_vllm:
            return super()._generate_single_turn(prompt_ids, *others, **options)
        ids = pad_sequence(list(map(torch.tensor, prompt_ids)), batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, prompt_ids)))[:, None]
        with self.accelerator.autocast():
            drawn = hf.generate(
                self.model,
                ids,
                attention_mask=mask,
                seeds=torch.randint(2**63 - 1, (len(ids),)),  # TRL seeds this generator, and saves it in checkpoints
                max_new_tokens=self.max_completion_length,
                temperature=self.temperature,
                top_k=self.top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                stop_tokens=self.eos_token_ids,
                progress=False,
            )
        lengths = drawn.lengths.tolist()
        tokens, logprobs = (
            [row[:n] for row, n in zip(x.tolist(), lengths, strict=True)] for x in (drawn.tokens, drawn.logprobs)
        )
        return tokens, logprobs, None

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **others: Any,
    ) -> Any:
        if given := [name for name, value in others.items() if value is not None]:
            raise _refusal(f"the model input {given[0]}")
        scored = torch.arange(input_ids.shape[1], device=input_ids.device) >= input_ids.shape[1] - logits_to_keep
        options = {
            "temperature": self.temperature,
            "return_entropy": compute_entropy,
            "return_aux_loss": compute_aux_loss,
        }
        size, parts = batch_size or len(input_ids), []
        for start in range(0, len(input_ids), size):
            ids, mask = input_ids[start : start + size], attention_mask[start : start + size]
            with self.accelerator.autocast():
                found = hf.logprobs(model, ids, attention_mask=mask, scored=scored.expand_as(ids), **options)
            parts.append(found if isinstance(found, tuple) else (found,))
        columns = list(zip(*parts, strict=True))
        aux_loss = torch.stack(columns.pop()).mean() if compute_aux_loss else None
        logprobs, *entropy = (torch.cat(each)[:, -logits_to_keep:] for each in columns)
        self._newest_logprobs = logprobs.detach()
        return logprobs, entropy[0] if entropy else None, aux_loss

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        if (sampled := inputs.get("sampling_per_token_logps")) is not None:
            # TRL keeps the first only if the weights change while it trains on these samples.
            trained = inputs.get("old_per_token_logps", self._newest_logprobs)
            is_drawn = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
            self._report_gap((trained - sampled).abs().where(is_drawn, 0).max())
        return loss

    def _report_gap(self, own: torch.Tensor) -> None:
        gap = self.accelerator.gather(own).max().item()
        if not (self.use_vllm and self.vllm_importance_sampling_correction):  # or else TRL has logged it
            self._metrics["train" if self.model.training else "eval"][GAP].append(gap)
        if gap != 0:
            message = (
                "the sampler's log-probabilities differ from the trainer's. A vLLM server needs SAMEBITS_VLLM=1, "
                "--logprobs-mode processed_logprobs, a 16-bit cache, and the trainer's type of weights and of device"
            )
            warnings.warn(message, SamplerMismatchWarning, stacklevel=1)


def _patch(model: PreTrainedModel, uses_vllm: bool) -> None:
    """vLLM is sent each weight with its adapters merged in."""
    if uses_vllm and any(map(weights.format_of, model.modules())):
        raise _refusal("use_vllm with quantized weights, which TRL can't send")
    adapters = patching.adapters_of(model)
    if uses_vllm and adapters == "separate":
        hf.unpatch(model)
    hf.patch(model, adapters="merged" if uses_vllm else adapters or "separate")


def _check_trl() -> None:
    for method, names in _OVERRIDDEN.items():
        found = getattr(trl.GRPOTrainer, method, None)
        if found is None or list(inspect.signature(found).parameters)[: len(names)] != names:
            raise _refusal(
                f"TRL {trl.__version__}, whose trainer has no {method}({', '.join(names[1:])}); upgrade samebits"
            )


def _check_options(args: Any) -> None:
    for name, neutral in (_REFUSED | (_REFUSED_WITH_VLLM if args.use_vllm else _REFUSED_WITHOUT_VLLM)).items():
        if (value := getattr(args, name, None)) not in (None, neutral, {}):
            raise _refusal(
                f"{name}={value!r}{' with use_vllm' * (name in _REFUSED_WITH_VLLM)}; leave it at its default"
            )
