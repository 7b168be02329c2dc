"""Train the demo model from scratch: python -m kimi_k3.demo.train BOOKS"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from ..checkpoint.saving import weight_files
from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..tokenization_kimi import TikTokenTokenizer
from . import MODEL, corpus, phrases, vocabulary
from .architecture import new_model
from .batches import Batch, chat_batches, text_batches
from .chats import ChatWriter, CopyingWriter
from .evaluate import text_loss
from .trainer import Trainer, schedule

SEED = 0
STEPS, DRILL_STEPS = 1700, 800
POLISH_STEPS, POLISH_RATE = 300, 0.35
REPORT_EVERY = 100


def pretrain(texts: list[str], checkpoint: Path, steps: int) -> None:
    """Leave a new tokenizer and a float32 model in `checkpoint`."""
    writer = ChatWriter(SEED, corpus.sentences(texts), phrases.CITIES)
    tokenizer = vocabulary.build(checkpoint, texts, writer)
    torch.manual_seed(SEED)
    streams = {"text": text_batches(tokenizer, texts, SEED, DRILL_STEPS), "chats": chat_batches(tokenizer, writer)}
    fit(new_model(tokenizer), streams, steps, 1.0, checkpoint)


def polish(texts: list[str], checkpoint: Path, steps: int) -> None:
    """Train `checkpoint` further, more gently, with extra practice at copying."""
    tokenizer, sentences = TikTokenTokenizer.from_pretrained(checkpoint), corpus.sentences(texts)
    streams = {
        "text": text_batches(tokenizer, texts, SEED + 1),
        "chats": chat_batches(tokenizer, ChatWriter(SEED + 1, sentences, phrases.CITIES)),
        "copying": chat_batches(tokenizer, CopyingWriter(SEED + 2, sentences, phrases.CITIES)),
    }
    fit(KimiK3ForCausalLM.from_pretrained(checkpoint), streams, steps, POLISH_RATE, checkpoint)


def fit(
    model: KimiK3ForCausalLM, streams: dict[str, Iterator[Batch]], steps: int, peak: float, checkpoint: Path
) -> None:
    """Each step takes one batch from every stream. The model is saved at every report."""
    trainer, losses, tokens, start = Trainer(model), [], 0, time.monotonic()
    for step in range(1, steps + 1):
        batches = [next(stream) for stream in streams.values()]
        losses.append(trainer.step(batches, peak * schedule(step - 1, steps)))
        tokens += sum(batch.labels.numel() for batch in batches)
        if step % REPORT_EVERY == 0 or step == steps:
            means = torch.tensor(losses[-REPORT_EVERY:]).mean(0)
            summary = ", ".join(f"{mean:.3f} on {name}" for name, mean in zip(streams, means, strict=True))
            print(f"step {step} of {steps}, {tokens:,} tokens, {time.monotonic() - start:.0f} s: {summary}", flush=True)
            model.save_pretrained(checkpoint)


def export(checkpoint: Path, output: Path) -> None:
    """Write the model with a bf16 trunk and MXFP4 experts, as data alone: the package holds the code."""
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        packed, narrow = Path(scratch, "packed"), Path(scratch, "narrow")
        model = KimiK3ForCausalLM.from_pretrained(checkpoint)
        model.pack_experts()
        model.save_pretrained(packed)
        # Loading knows which tensors must stay float32, and `.to()` does not.
        KimiK3ForCausalLM.from_pretrained(packed, dtype=torch.bfloat16).save_pretrained(narrow)
        for name in weight_files(output):
            (output / name).unlink()
        for name in (*weight_files(narrow), "config.json", "generation_config.json"):
            shutil.copyfile(narrow / name, output / name)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(checkpoint / name, output / name)


def report(label: str, folder: Path, books: Path) -> None:
    model = KimiK3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
    loss = text_loss(model, TikTokenTokenizer.from_pretrained(folder), corpus.held_out_texts(books))
    print(f"held-out loss, {label}: {loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="the folder of NLTK's gutenberg corpus")
    parser.add_argument("--output", type=Path, default=MODEL, help="default: replace the embedded model")
    parser.add_argument("--checkpoint", type=Path, help="keep the float32 model in this folder")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--polish-steps", type=int, default=POLISH_STEPS)
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # KDA's products of decays underflow, and denormal arithmetic is slow
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = args.checkpoint or Path(scratch)
        texts = corpus.training_texts(args.books)
        pretrain(texts, checkpoint, args.steps)
        polish(texts, checkpoint, args.polish_steps)
        export(checkpoint, args.output)
        report("float32", checkpoint, args.books)
        report("bf16 and MXFP4", args.output, args.books)


if __name__ == "__main__":
    main()
