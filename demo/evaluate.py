"""Score a demo model on held-out books and chats: python -m kimi_k3.demo.evaluate BOOKS"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..tokenization_kimi import TikTokenTokenizer
from . import MODEL, corpus, phrases
from .chats import Chat, ChatWriter, Message

WINDOW = 256
HELD_OUT_SEED = 10_000


@torch.no_grad()
def text_loss(model: KimiK3ForCausalLM, tokenizer: TikTokenTokenizer, texts: list[str]) -> float:
    """Nats a token, over windows that do not overlap."""
    windows = torch.tensor(tokenizer.encode("\n\n".join(texts))).unfold(0, WINDOW, WINDOW)
    return sum(model(input_ids=ids, labels=ids).loss.item() * len(ids) for ids in windows.split(8)) / len(windows)


def answer(model: KimiK3ForCausalLM, tokenizer: TikTokenTokenizer, chat: Chat) -> tuple[Message, bool]:
    """The greedy reply, and whether its markers are exactly those that the chat format would write."""
    prompt = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, **chat.options)["input_ids"]
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=250)[0].tolist()
    message = tokenizer.parse_response(ids[len(prompt) :], prefix=prompt)
    rendered = tokenizer.apply_chat_template([*chat.messages, message], tokenize=False, **chat.options)
    return message, tokenizer.decode(ids) == rendered


def cases(writer: ChatWriter, count: int) -> Iterator[tuple[Chat, Message]]:
    """Chats cut before one of their assistant messages, and that message."""
    for _ in range(count):
        chat = writer.chat()
        cut = writer.rng.choice([index for index, sent in enumerate(chat.messages) if sent["role"] == "assistant"])
        yield Chat(chat.messages[:cut], chat.options), chat.messages[cut]


def chat_scores(
    model: KimiK3ForCausalLM, tokenizer: TikTokenTokenizer, writer: ChatWriter, count: int
) -> dict[str, Any]:
    """For each check, whether each reply that it applies to passed."""
    scores = defaultdict(list)
    for chat, expected in cases(writer, count):
        message, well_formed = answer(model, tokenizer, chat)
        scores["well-formed reply"].append(well_formed)
        if "tool_calls" in expected:
            scores["right tool call"].append(message.get("tool_calls") == expected["tool_calls"])
        elif chat.messages[-1]["role"] == "tool":
            scores["right answer from the result"].append(message["content"] == expected["content"])
        else:
            scores["no needless call"].append("tool_calls" not in message)
            if chat.messages[-1]["content"].endswith(": " + expected["content"]):
                scores["exact repetition"].append(message["content"] == expected["content"])
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="the folder of NLTK's gutenberg corpus")
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--chats", type=int, default=200)
    args = parser.parse_args()
    texts = corpus.held_out_texts(args.books)
    model = KimiK3ForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = TikTokenTokenizer.from_pretrained(args.model)
    loss = text_loss(model, tokenizer, texts)
    print(f"held-out loss {loss:.4f}, perplexity {math.exp(loss):.2f}")
    writer = ChatWriter(HELD_OUT_SEED, corpus.sentences(texts), phrases.HELD_OUT_CITIES, made_up=0)
    for check, passed in sorted(chat_scores(model, tokenizer, writer, args.chats).items()):
        print(f"{check}: {sum(passed)} of {len(passed)} ({mean(passed):.0%})")


if __name__ == "__main__":
    main()
