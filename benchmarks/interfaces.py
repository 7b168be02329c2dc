"""Time each feature through each interface, at a usual size and at ten times that. docs/benchmarks.md has the results.

python benchmarks/interfaces.py --work SCRATCH
"""

import argparse
import base64
import contextlib
import io
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from checkpoints import DEMO_TEXT_TOKENS, DEMO_VOCAB_SIZE, copy_demo_tokenizer, make_checkpoint
from openai import OpenAI
from peft import LoraConfig, get_peft_model
from PIL import Image
from serving import running_server
from transformers import BatchFeature, Trainer, TrainingArguments, pipeline
from workload import time_call

from kimi_k3 import KimiK3ForConditionalGeneration, KimiK3Processor
from kimi_k3.cli.main import main as run_cli

Message = dict[str, Any]
Chat = list[Message]

# The model is `dev`, with the demo model's vocabulary and a vision tower of the real width and a ninth of its depth.
VISION_TOWER = {
    "vt_hidden_size": 1024,
    "vt_intermediate_size": 4096,
    "vt_num_hidden_layers": 3,
    "qkv_hidden_size": 1536,
    "vt_num_attention_heads": 12,
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
}
PRESET_CHANGES = [f"vocab_size={DEMO_VOCAB_SIZE}", f"vision={json.dumps(VISION_TOWER)}"]

WORDS = ("the", "old", "man", "garden", "was", "dark", "and", "she", "said", "nothing")
CONTROL_TOKEN_IDS = range(DEMO_TEXT_TOKENS, DEMO_VOCAB_SIZE)  # These are suppressed, as they would end a reply early.
BATCH_REPLY_TOKENS = 30
MAX_SECONDS_TO_REPEAT = 8


class Case(NamedTuple):
    """One row of the table: a batch of chats, and the length of the reply to each."""

    name: str
    chats: list[Chat]
    tools: list[dict[str, Any]] | None = None
    reply_tokens: int = 1

    def generate_options(self) -> dict[str, Any]:
        return {"max_new_tokens": self.reply_tokens, "do_sample": False, "suppress_tokens": list(CONTROL_TOKEN_IDS)}


def random_text(num_words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=num_words))


def text_message(num_words: int, seed: int = 0, role: str = "user") -> Message:
    return {"role": role, "content": random_text(num_words, seed)}


def image_message(width: int, height: int, num_images: int = 1) -> Message:
    """Make a message with copies of one picture of noise, and then a question."""
    jpeg = io.BytesIO()
    Image.effect_noise((width, height), 30).save(jpeg, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    image_part = {"type": "image_url", "image_url": {"url": url}}
    return {"role": "user", "content": [image_part] * num_images + [{"type": "text", "text": "What is this?"}]}


def cases() -> Iterator[Case]:
    yield Case("one word", [[text_message(1)]])
    for count in 70, 700:
        yield Case(f"reply of {count}", [[text_message(5)]], reply_tokens=count)
    for count in 900, 9000:
        yield Case(f"{count:,} words", [[text_message(count)]])
    for count in 3, 30:
        chats = [[text_message(20 + row, seed=row)] for row in range(count)]
        yield Case(f"batch of {count}", chats, reply_tokens=BATCH_REPLY_TOKENS)
    for count in 15, 151:
        chat = [text_message(9, seed=turn, role="assistant" if turn % 2 else "user") for turn in range(count)]
        yield Case(f"{count} messages", [chat])
    for count in 7, 70:
        functions = [{"name": f"tool_{index}", "description": random_text(9, seed=index)} for index in range(count)]
        tools = [{"type": "function", "function": function} for function in functions]
        yield Case(f"{count} tools", [[text_message(5)]], tools)
    for count in 1, 10:
        yield Case(f"{count} of 611×437", [[image_message(611, 437, count)]])
    yield Case("1920×1080", [[image_message(1920, 1080)]])


class Interfaces:
    """The ways to use one checkpoint. Each `run_` method returns `NotImplemented` for a case that it cannot take."""

    def __init__(self, folder: Path, client: OpenAI) -> None:
        self.folder = folder
        self.client = client
        self.model = KimiK3ForConditionalGeneration.from_pretrained(folder)
        self.processor = KimiK3Processor.from_pretrained(folder)
        self.text_pipeline = pipeline("text-generation", model=self.model, tokenizer=self.processor.tokenizer)
        self.image_pipeline = pipeline("image-text-to-text", model=self.model, processor=self.processor)
        self.lora_model = get_peft_model(KimiK3ForConditionalGeneration.from_pretrained(folder), LoraConfig())

    def columns(self) -> dict[str, Callable[[Case], object]]:
        return {
            "Python": self.run_generate,
            "Pipeline": self.run_pipeline,
            "Command": self.run_command,
            "Server": self.run_server,
            "Trainer": self.run_trainer,
        }

    def encode(self, chats: list[Chat], tools: list[dict[str, Any]] | None) -> BatchFeature:
        return self.processor(messages=chats, tools=tools, padding=True)

    def run_generate(self, case: Case) -> object:
        return self.model.generate(**self.encode(case.chats, case.tools), **case.generate_options())

    def run_pipeline(self, case: Case) -> object:
        has_images = isinstance(case.chats[0][0]["content"], list)
        if has_images:
            return self.image_pipeline(text=case.chats, generate_kwargs=case.generate_options())
        return self.text_pipeline(case.chats, tools=case.tools, batch_size=len(case.chats), **case.generate_options())

    def run_command(self, case: Case) -> object:
        if len(case.chats) > 1 or len(case.chats[0]) > 1 or case.tools:
            return NotImplemented
        content = case.chats[0][0]["content"]
        *image_parts, text_part = content if isinstance(content, list) else [{"text": content}]
        arguments = ["generate", text_part["text"], f"--model={self.folder}", "--temperature=0"]
        arguments += [f"--image={part['image_url']['url']}" for part in image_parts]
        arguments.append(f"--max-new-tokens={case.reply_tokens}")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            exit_status = run_cli(arguments)
        if exit_status:
            sys.exit("failed")
        return exit_status

    def run_server(self, case: Case) -> object:
        options: dict[str, Any] = {
            "tools": case.tools,
            "max_tokens": case.reply_tokens,
            "logit_bias": {str(token_id): -100 for token_id in CONTROL_TOKEN_IDS},
        }

        def request(chat: list[Any]) -> object:
            return self.client.chat.completions.create(model="kimi-k3", messages=chat, temperature=0, **options)

        with ThreadPoolExecutor(len(case.chats)) as pool:
            return list(pool.map(request, case.chats))

    def run_trainer(self, case: Case) -> object:
        """Take one LoRA step on the chats. A case that is about a long reply has no meaning in training."""
        if case.reply_tokens > BATCH_REPLY_TOKENS:
            return NotImplemented

        def collate(chats: list[Chat]) -> dict[str, Any]:
            inputs = self.encode(chats, case.tools)
            return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}

        with tempfile.TemporaryDirectory() as output_dir, contextlib.redirect_stdout(io.StringIO()):
            settings = TrainingArguments(
                output_dir,
                max_steps=1,
                per_device_train_batch_size=len(case.chats),
                remove_unused_columns=False,
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=True,
            )
            return Trainer(self.lora_model, settings, collate, case.chats).train()


def time_cell(run: Callable[[Case], object], case: Case) -> str:
    """Return one cell of the table: the median seconds of three runs, or the seconds of one run that takes long."""
    start = time.perf_counter()
    if run(case) is NotImplemented:
        return ""
    times = [time.perf_counter() - start]
    if times[0] < MAX_SECONDS_TO_REPEAT:
        times += [time_call(run, case) for _ in range(2)]
    return f"{statistics.median(times):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()

    folder = make_checkpoint(args.work / "interfaces", "dev", PRESET_CHANGES)
    copy_demo_tokenizer(folder)
    torch.manual_seed(0)
    with running_server("--model", folder, "--prefix-memory", 0) as server:
        interfaces = Interfaces(folder, server.client)
        columns = interfaces.columns()
        print(f"| Input | Tokens | {' | '.join(columns)} |")
        print("|---" * (2 + len(columns)) + "|")
        for case in cases():
            if args.only in case.name:
                num_tokens = interfaces.encode(case.chats, case.tools)["attention_mask"].sum()
                cells = [time_cell(run, case) for run in columns.values()]
                print(f"| {case.name} | {num_tokens:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
