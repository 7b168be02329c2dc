"""What the examples share: their command line, their data, and a run of transformers' Trainer."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

from torch import nn
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, PreTrainedTokenizerBase, Trainer, TrainingArguments

from kimi_k3 import read_chats

Chats = list[dict[str, list[int]]]  # Each chat has `input_ids` and `labels`.


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder that kimi-k3 attach or prepare made")
    parser.add_argument("chats", help="a JSONL file or a JSON array of chats, in any form that read_chats takes")
    parser.add_argument("out", type=Path)
    parser.add_argument("--targets", nargs="+", default="all-linear", help="for LoRA; default: all-linear")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rate", type=float, default=2e-4, help="the learning rate")
    parser.add_argument("--ignore-keys", nargs="+", default=(), help="keys of the data to leave out")
    parser.add_argument("--no-think-tags", dest="think_tags", action="store_false", help="keep <think> as text")
    args = parser.parse_args()
    if args.targets == ["all-linear"]:
        args.targets = "all-linear"  # In a list, PEFT would take it for the name of a module.
    return args


def load_data(args: argparse.Namespace) -> tuple[PreTrainedTokenizerBase, Chats]:
    """Return the tokenizer and the chats, or exit. Call it first, so that a bad line is found before a model loads."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=True)
        chats = read_chats(args.chats, tokenizer, ignore_keys=args.ignore_keys, think_tags=args.think_tags)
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


def train(model: nn.Module, tokenizer: PreTrainedTokenizerBase, chats: Chats, args: argparse.Namespace) -> None:
    """Train and save into `args.out`. If an earlier run has left a checkpoint there, go on from it."""
    training_args = TrainingArguments(
        output_dir=args.out,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch,
        learning_rate=args.rate,
        gradient_checkpointing=True,
        logging_steps=10,
        save_steps=50,
        save_total_limit=2,
    )
    # A model that fits the first of several GPUs would be wrapped in DataParallel, which cannot copy packed experts.
    training_args._n_gpu = min(1, training_args.n_gpu)  # noqa: SLF001
    trainer = Trainer(model, training_args, data_collator=DataCollatorForSeq2Seq(tokenizer), train_dataset=chats)
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(args.out))
    trainer.save_model()
