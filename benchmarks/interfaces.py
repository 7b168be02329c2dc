"""Time each feature through each interface, at a usual size and at ten times that. docs/benchmarks.md has the results.

python benchmarks/interfaces.py --work SCRATCH
"""

import argparse
import base64
import contextlib
import io
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compare import make_checkpoint
from peft import LoraConfig, get_peft_model
from PIL import Image
from reuse import timed
from serving import server
from transformers import Trainer, TrainingArguments, pipeline

from kimi_k3 import KimiK3ForConditionalGeneration, KimiK3Processor
from kimi_k3.cli.main import main as command
from kimi_k3.demo import MODEL

# `dev`, with the demo model's vocabulary and a vision tower of the real width and a ninth of its depth.
TOWER = {"vt_hidden_size": 1024, "vt_intermediate_size": 4096, "vt_num_hidden_layers": 3, "qkv_hidden_size": 1536}
TOWER |= {"vt_num_attention_heads": 12, "init_pos_emb_height": 64, "init_pos_emb_width": 64}
CHANGES = ["vocab_size=2560", f"vision={json.dumps(TOWER)}"]
WORDS = ("the", "old", "man", "garden", "was", "dark", "and", "she", "said", "nothing")
UNWANTED = range(2304, 2560)  # control tokens, which would end a reply early


class Case(NamedTuple):
    name: str
    chats: list[list[dict[str, Any]]]
    tools: list[dict[str, Any]] | None = None
    reply: int = 1


def said(words: int, seed: int = 0, role: str = "user") -> dict[str, Any]:
    return {"role": role, "content": " ".join(random.Random(seed).choices(WORDS, k=words))}


def shown(width: int, height: int, count: int = 1) -> dict[str, Any]:
    Image.effect_noise((width, height), 30).save(file := io.BytesIO(), "JPEG")
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    return {"role": "user", "content": [part] * count + [{"type": "text", "text": "What is this?"}]}


def cases() -> Iterator[Case]:
    yield Case("one word", [[said(1)]])
    yield from (Case(f"reply of {count}", [[said(5)]], reply=count) for count in (70, 700))
    yield from (Case(f"{count:,} words", [[said(count)]]) for count in (900, 9000))
    yield from (
        Case(f"batch of {count}", [[said(20 + row, row)] for row in range(count)], reply=30) for count in (3, 30)
    )
    for count in 15, 151:
        yield Case(f"{count} messages", [[said(9, turn, ("user", "assistant")[turn % 2]) for turn in range(count)]])
    for count in 7, 70:
        tools = [{"name": f"tool_{index}", "description": said(9, index)["content"]} for index in range(count)]
        yield Case(f"{count} tools", [[said(5)]], [{"type": "function", "function": tool} for tool in tools])
    yield from (Case(f"{count} of 611×437", [[shown(611, 437, count)]]) for count in (1, 10))
    yield Case("1920×1080", [[shown(1920, 1080)]])


def interfaces(folder: Path, client: Any) -> dict[str, Callable[[Case], object]]:
    model, processor = KimiK3ForConditionalGeneration.from_pretrained(folder), KimiK3Processor.from_pretrained(folder)
    text_pipe = pipeline("text-generation", model=model, tokenizer=processor.tokenizer)
    image_pipe = pipeline("image-text-to-text", model=model, processor=processor)
    adapted = get_peft_model(KimiK3ForConditionalGeneration.from_pretrained(folder), LoraConfig())

    def settings(case: Case) -> dict[str, Any]:
        return {"max_new_tokens": case.reply, "do_sample": False, "suppress_tokens": list(UNWANTED)}

    def python(case: Case) -> object:
        return model.generate(**processor(messages=case.chats, tools=case.tools, padding=True), **settings(case))

    def piped(case: Case) -> object:
        if isinstance(case.chats[0][0]["content"], list):
            return image_pipe(text=case.chats, generate_kwargs=settings(case))
        return text_pipe(case.chats, tools=case.tools, batch_size=len(case.chats), **settings(case))

    def run_command(case: Case) -> object:
        (message, *more), *others = case.chats
        if more or others or case.tools:
            return NotImplemented
        parts = message["content"] if isinstance(message["content"], list) else [{"text": message["content"]}]
        options = [f"--image={part['image_url']['url']}" for part in parts[:-1]] + [f"--max-new-tokens={case.reply}"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return command(
                ["generate", parts[-1]["text"], f"--model={folder}", "--temperature=0", *options]
            ) and sys.exit("failed")

    def served(case: Case) -> object:
        options = {"tools": case.tools, "max_tokens": case.reply, "logit_bias": dict.fromkeys(map(str, UNWANTED), -100)}
        with ThreadPoolExecutor(len(case.chats)) as pool:
            create = client.chat.completions.create
            return list(
                pool.map(lambda chat: create(model="kimi-k3", messages=chat, temperature=0, **options), case.chats)
            )

    def train(case: Case) -> object:
        def collate(chats: list[Any]) -> dict[str, Any]:
            inputs = processor(messages=chats, tools=case.tools, padding=True)
            return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}

        if case.reply > 30:
            return NotImplemented
        sizes = {"max_steps": 1, "per_device_train_batch_size": len(case.chats), "remove_unused_columns": False}
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            quiet = TrainingArguments(out, save_strategy="no", disable_tqdm=True, use_cpu=True, **sizes)
            return Trainer(adapted, quiet, collate, case.chats).train()

    return {"Python": python, "Pipeline": piped, "Command": run_command, "Server": served, "Trainer": train}


def seconds(way: Callable[[Case], object], case: Case) -> str:
    """The median of three runs, or one run that takes long."""
    start = time.perf_counter()
    if way(case) is NotImplemented:
        return ""
    times = [time.perf_counter() - start]
    times += [timed(way, case) for _ in range(2 if times[0] < 8 else 0)]
    return f"{statistics.median(times):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()
    folder = make_checkpoint(args.work / "interfaces", "dev", CHANGES)
    for name in "tiktoken.model", "tokenizer_config.json":
        shutil.copy(MODEL / name, folder)
    torch.manual_seed(0)
    with server("--model", folder, "--prefix-memory", 0) as (client, _):
        ways, processor = interfaces(folder, client), KimiK3Processor.from_pretrained(folder)
        print(f"| Input | Tokens | {' | '.join(ways)} |\n{'|---' * (2 + len(ways))}|")
        for case in (case for case in cases() if args.only in case.name):
            cells = [f"{processor(messages=case.chats, tools=case.tools, padding=True)['attention_mask'].sum():,}"]
            cells += [seconds(way, case) for way in ways.values()]
            print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
