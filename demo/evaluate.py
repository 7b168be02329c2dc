"""Score a demo model on held-out chats: python -m kimi_k3.demo.evaluate BOOKS"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torch

from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..tokenization_kimi import TikTokenTokenizer
from . import MODEL, corpus, phrases
from .chats import Chat, ChatWriter, Message

MAX_REPLY_TOKENS = 250
HELD_OUT_SEED = 10_000


def answer(model: KimiK3ForCausalLM, tokenizer: TikTokenTokenizer, chat: Chat) -> tuple[Message, bool]:
    """Return the greedy reply, and whether its markers are exactly those that the chat format would write."""
    prompt_ids = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, **chat.options)["input_ids"]
    output = model.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=MAX_REPLY_TOKENS)
    token_ids = output[0].tolist()
    reply = tokenizer.parse_response(token_ids[len(prompt_ids) :], prefix=prompt_ids)
    rendered = tokenizer.apply_chat_template([*chat.messages, reply], tokenize=False, **chat.options)
    return reply, tokenizer.decode(token_ids) == rendered


def draw_cases(writer: ChatWriter, num_chats: int) -> Iterator[tuple[Chat, Message]]:
    """Yield chats that are cut before one of the assistant's messages, each with that message."""
    for _ in range(num_chats):
        chat = writer.chat()
        assistant_indices = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        cut = writer.rng.choice(assistant_indices)
        yield Chat(chat.messages[:cut], chat.options), chat.messages[cut]


def chat_scores(
    model: KimiK3ForCausalLM, tokenizer: TikTokenTokenizer, writer: ChatWriter, num_chats: int
) -> dict[str, list[bool]]:
    """Return, for each check, whether each of the replies that it applies to passed."""
    scores: dict[str, list[bool]] = defaultdict(list)
    for chat, expected in draw_cases(writer, num_chats):
        reply, is_well_formed = answer(model, tokenizer, chat)
        last_message = chat.messages[-1]
        scores["well-formed reply"].append(is_well_formed)
        if "tool_calls" in expected:
            scores["right tool call"].append(reply.get("tool_calls") == expected["tool_calls"])
        elif last_message["role"] == "tool":
            scores["right answer from the result"].append(reply["content"] == expected["content"])
        else:
            scores["no needless call"].append("tool_calls" not in reply)
            asks_for_repetition = last_message["content"].endswith(": " + expected["content"])
            if asks_for_repetition:
                scores["exact repetition"].append(reply["content"] == expected["content"])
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
    writer = ChatWriter(HELD_OUT_SEED, corpus.sentences(texts), phrases.HELD_OUT_CITIES, invented_city_share=0)
    for check, passed in sorted(chat_scores(model, tokenizer, writer, args.chats).items()):
        print(f"{check}: {sum(passed)} of {len(passed)} ({mean(passed):.0%})")


if __name__ == "__main__":
    main()
