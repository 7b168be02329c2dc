"""Train the demo model from scratch: python -m kimi_k3.demo.train BOOKS"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from ..checkpoint.saving import weight_files
from ..evaluation.comparison import Comparison, compare_models
from ..evaluation.samples import read_samples
from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..tokenization_kimi import TikTokenTokenizer
from . import MODEL, corpus, phrases, vocabulary
from .architecture import new_model
from .batches import Batch, chat_batches, text_batches
from .chats import ChatWriter, CopyingWriter
from .trainer import Trainer, lr_schedule

SEED = 0
HELD_OUT_CONTEXT = 256  # The model sees no longer plain text.
PRETRAIN_STEPS = 1700
DRILL_STEPS = 800  # This many of the first steps include a copying drill.
POLISH_STEPS = 300
POLISH_LR_SCALE = 0.35
STEPS_PER_REPORT = 100


def pretrain(texts: list[str], checkpoint: Path, steps: int) -> None:
    """Learn a vocabulary and train a new model, and leave both in `checkpoint`, with float32 weights."""
    writer = ChatWriter(SEED, corpus.sentences(texts), phrases.CITIES)
    tokenizer = vocabulary.build_tokenizer(checkpoint, texts, writer)
    torch.manual_seed(SEED)
    streams = {
        "text": text_batches(tokenizer, texts, SEED, DRILL_STEPS),
        "chats": chat_batches(tokenizer, writer),
    }
    fit(new_model(tokenizer), streams, steps, checkpoint)


def polish(texts: list[str], checkpoint: Path, steps: int) -> None:
    """Train the model in `checkpoint` further, at lower learning rates and with extra practice at copying."""
    tokenizer = TikTokenTokenizer.from_pretrained(checkpoint)
    sentences = corpus.sentences(texts)
    streams = {
        "text": text_batches(tokenizer, texts, SEED + 1),
        "chats": chat_batches(tokenizer, ChatWriter(SEED + 1, sentences, phrases.CITIES)),
        "copying": chat_batches(tokenizer, CopyingWriter(SEED + 2, sentences, phrases.CITIES)),
    }
    model = KimiK3ForCausalLM.from_pretrained(checkpoint)
    fit(model, streams, steps, checkpoint, peak_lr_scale=POLISH_LR_SCALE)


def fit(
    model: KimiK3ForCausalLM,
    streams: dict[str, Iterator[Batch]],
    steps: int,
    checkpoint: Path,
    peak_lr_scale: float = 1.0,
) -> None:
    """Train on one batch from every stream at each step. Each report of the losses also saves the model."""
    trainer = Trainer(model)
    losses: list[list[float]] = []  # Each step adds a loss for every stream.
    num_tokens = 0
    start_time = time.monotonic()
    for step in range(1, steps + 1):
        batches = [next(stream) for stream in streams.values()]
        lr_scale = peak_lr_scale * lr_schedule(step - 1, steps)
        losses.append(trainer.step(batches, lr_scale))
        num_tokens += sum(batch.labels.numel() for batch in batches)

        if step % STEPS_PER_REPORT == 0 or step == steps:
            mean_losses = torch.tensor(losses[-STEPS_PER_REPORT:]).mean(0)
            summary = ", ".join(f"{loss:.3f} on {name}" for name, loss in zip(streams, mean_losses, strict=True))
            seconds = time.monotonic() - start_time
            print(f"step {step} of {steps}, {num_tokens:,} tokens, {seconds:.0f} s: {summary}", flush=True)
            model.save_pretrained(checkpoint)


def export(checkpoint: Path, output: Path) -> None:
    """Write the model with MXFP4 experts and the rest in bf16. It gets no code files, as the package has the code."""
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        packed_folder = Path(scratch, "packed")
        model = KimiK3ForCausalLM.from_pretrained(checkpoint)
        model.pack_experts()
        model.save_pretrained(packed_folder)

        # Loading knows which tensors must stay in float32, and `.to()` does not.
        bf16_folder = Path(scratch, "bf16")
        KimiK3ForCausalLM.from_pretrained(packed_folder, dtype=torch.bfloat16).save_pretrained(bf16_folder)

        for name in weight_files(output):
            (output / name).unlink()
        for name in (*weight_files(bf16_folder), "config.json", "generation_config.json"):
            shutil.copyfile(bf16_folder / name, output / name)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(checkpoint / name, output / name)


def compare_on_held_out_text(checkpoint: Path, output: Path, books: Path) -> Comparison:
    """Compare the float32 model with the exported one, as `kimi-k3 compare` would."""
    with tempfile.TemporaryDirectory() as scratch:
        corpus.write_texts(books, Path(scratch))
        tokenizer = TikTokenTokenizer.from_pretrained(output)
        samples = read_samples(Path(scratch, corpus.HELD_OUT_FILE), tokenizer, HELD_OUT_CONTEXT)
    before = KimiK3ForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    after = KimiK3ForCausalLM.from_pretrained(output, dtype=torch.float32)
    return compare_models(before, after, samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="the folder of NLTK's gutenberg corpus")
    parser.add_argument("--output", type=Path, default=MODEL, help="default: replace the embedded model")
    parser.add_argument("--checkpoint", type=Path, help="keep the float32 model in this folder")
    parser.add_argument("--steps", type=int, default=PRETRAIN_STEPS)
    parser.add_argument("--polish-steps", type=int, default=POLISH_STEPS)
    args = parser.parse_args()

    torch.set_flush_denormal(True)  # KDA's products of decays underflow, and denormal arithmetic is slow.
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = args.checkpoint or Path(scratch)
        texts = corpus.training_texts(args.books)
        pretrain(texts, checkpoint, args.steps)
        polish(texts, checkpoint, args.polish_steps)
        export(checkpoint, args.output)
        result = compare_on_held_out_text(checkpoint, args.output, args.books)
        print(f"held-out perplexity: {result.perplexity_a:.2f} in float32, {result.perplexity_b:.2f} in bf16 and MXFP4")


if __name__ == "__main__":
    main()
