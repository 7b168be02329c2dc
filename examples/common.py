"""What the examples share: their command line, their data, and a run of transformers' Trainer."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, PreTrainedTokenizerBase, Trainer, TrainingArguments

from kimi_k3 import read_chats

if TYPE_CHECKING:
    from peft import LoraConfig

Chats = list[dict[str, list[int]]]  # Each chat has `input_ids` and `labels`.


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder that kimi-k3 attach or prepare made")
    parser.add_argument("data", help="a JSONL file or a JSON array")
    parser.add_argument("out", type=Path)
    parser.add_argument("--targets", nargs="+", default=["all-linear"], help="for LoRA; default: all-linear")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rate", type=float, default=2e-4, help="the learning rate")
    return parser


def parse_arguments(description: str) -> argparse.Namespace:
    """Parse the command line of a script whose data is chats, in any form that `read_chats` takes."""
    parser = make_parser(description)
    parser.add_argument("--ignore-keys", nargs="+", default=(), help="keys of the data to leave out")
    parser.add_argument("--no-think-tags", dest="think_tags", action="store_false", help="keep <think> as text")
    return parser.parse_args()


def load_data(args: argparse.Namespace) -> tuple[PreTrainedTokenizerBase, Chats]:
    """Return the tokenizer and the chats, or exit. Call it first, so that a bad line is found before a model loads."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=True)
        chats = read_chats(args.data, tokenizer, ignore_keys=args.ignore_keys, think_tags=args.think_tags)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    return tokenizer, chats


def choose_device_map() -> str | None:
    """Spread the model over the GPUs and the host, unless torchrun has started a process for each GPU."""
    return None if "LOCAL_RANK" in os.environ else "auto"


def last_whole_checkpoint(out: Path) -> str | None:
    """Find the checkpoint to resume from. Trainer writes its state last, so one that was cut short has none."""
    folders = {}
    for path in out.glob("checkpoint-*/trainer_state.json"):
        with contextlib.suppress(json.JSONDecodeError):
            folders[json.loads(path.read_bytes())["global_step"]] = str(path.parent)
    return folders[max(folders)] if folders else None


def lora_config(args: argparse.Namespace, task_type: str) -> "LoraConfig":
    from peft import LoraConfig  # parallel.py runs without PEFT.

    # In a list, PEFT would take "all-linear" for the name of a module.
    targets = "all-linear" if args.targets == ["all-linear"] else args.targets
    return LoraConfig(r=16, lora_alpha=32, target_modules=targets, task_type=task_type)


def trainer_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "output_dir": str(args.out),
        "num_train_epochs": args.epochs,
        "per_device_train_batch_size": args.batch,
        "learning_rate": args.rate,
        "gradient_checkpointing": True,
        "logging_steps": 10,
        "save_steps": 50,
        "save_total_limit": 2,
    }


def trl_settings(args: argparse.Namespace) -> dict[str, Any]:
    return trainer_settings(args) | {
        "trust_remote_code": True,
        "model_init_kwargs": {"dtype": "auto"},  # TRL would load the trunk in float32, at twice its size.
        "use_cpu": not torch.accelerator.is_available(),
        "pad_to_multiple_of": None,  # TRL pads to 128 tokens for the sake of cuDNN's attention, which K3 does not use.
    }


def train(model: nn.Module, tokenizer: PreTrainedTokenizerBase, chats: Chats, args: argparse.Namespace) -> None:
    settings = without_data_parallel(TrainingArguments(**trainer_settings(args)))
    run(Trainer(model, settings, data_collator=DataCollatorForSeq2Seq(tokenizer), train_dataset=chats))


def without_data_parallel(settings: TrainingArguments) -> TrainingArguments:
    """Keep a model that fits the first of several GPUs out of DataParallel, which cannot copy packed experts."""
    settings._n_gpu = min(1, settings.n_gpu)  # noqa: SLF001
    return settings


def run(trainer: Trainer) -> None:
    """Train and save. If an earlier run has left a checkpoint in the output folder, go on from it."""
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(Path(trainer.args.output_dir)))
    trainer.save_model()
