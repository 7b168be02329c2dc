"""What the examples share: their arguments, and a Trainer."""

import argparse
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from kimi_k3 import read_chats


def parse_arguments(description: str) -> tuple[argparse.Namespace, Any, Any]:
    """The arguments, the tokenizer and the chats, which are checked before a model is loaded."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder that kimi-k3 attach or prepare made")
    parser.add_argument("chats", help='a file with one {"messages": [...]} on each line')
    parser.add_argument("out", type=Path)
    parser.add_argument("--targets", nargs="+", default="all-linear", help="for LoRA; default: all-linear")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rate", type=float, default=2e-4, help="the learning rate")
    args = parser.parse_args()
    args.targets = "all-linear" if args.targets == ["all-linear"] else args.targets
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=True)
        return args, tokenizer, read_chats(args.chats, tokenizer)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


def train(model: Any, tokenizer: Any, chats: Any, args: argparse.Namespace) -> None:
    settings = TrainingArguments(
        args.out,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch,
        learning_rate=args.rate,
        gradient_checkpointing=True,
        logging_steps=10,
        save_steps=50,
        save_total_limit=2,
    )
    trainer = Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), chats)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
    trainer.save_model()
