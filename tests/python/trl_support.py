"""A short GRPO run on a tiny model, through TRL."""

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig

from hf_support import VOCABULARY
from samebits.trl import GAP, GRPOTrainer

PROMPTS = ["5 6 7 8 9", "11", "20 21 22", "30 31"]


def tokenizer():
    """Each token is its own number."""
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def trainer_for(model, folder, device="cpu", peft_config=None, **changes):
    options = {
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_generations": 2,
        "max_completion_length": 5,
        "temperature": 0.8,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": device == "cpu",
    }
    data, args = Dataset.from_dict({"prompt": PROMPTS}), GRPOConfig(str(folder), **options | changes)
    return GRPOTrainer(model, reward, args, data, processing_class=tokenizer(), peft_config=peft_config)


def train_on_policy(trainer):
    """The weights afterwards. Every step must have moved them, and every importance ratio must have been 1."""
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    assert [entry[GAP] for entry in steps] == [0] * len(steps) != []
    assert all(entry["grad_norm"] > 0 for entry in steps)
    return {name: x.detach() for name, x in trainer.model.named_parameters()}
