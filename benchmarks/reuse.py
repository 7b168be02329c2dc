"""Time a second turn, the check of a draft, and prompt lookup. docs/reuse.md has the results.

python benchmarks/reuse.py --work SCRATCH
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from compare import make_checkpoint, warm
from work import RandomTokens, random_ids

from kimi_k3 import KimiK3Cache, KimiK3ForConditionalGeneration, TikTokenTokenizer
from kimi_k3.demo import MODEL

TEXTS = {
    "repeats": "The old man walked slowly down the road, and the dog came after him. " * 4,
    "a story": [{"role": "user", "content": "Tell me a story."}],
}


def timed(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def second_turn(model: Any, seed: int) -> tuple[float, float]:
    store, options = model.prefix_store(), {"do_sample": False, "eos_token_id": None}
    first = random_ids(model, 1, 1996, seed)
    first[0, 499::499] = model.generation_config.eos_token_id
    chat = model.generate(first, prefixes=store, max_new_tokens=4, logits_processor=[RandomTokens(seed)], **options)
    ids = torch.cat([chat, random_ids(model, 1, 50, seed + 1)], dim=1)
    reused = timed(model.generate, ids, prefixes=store, max_new_tokens=1, **options)
    return timed(model.generate, ids, max_new_tokens=1, **options), reused


@torch.no_grad()
def draft_cost(model: Any) -> float:
    """A pass over the last token and four drafted ones, and taking two back, in decoding steps."""
    model(random_ids(model, 1, 100, 0), cache=(plain := KimiK3Cache(model.config)), logits_to_keep=1)
    drafted, ratios = plain.branch(), []
    drafted.activate_past_recording()
    for seed in range(24):
        check = timed(model, random_ids(model, 1, 5, seed), cache=drafted) + timed(drafted.crop, -2)
        ratios.append(check / timed(model, random_ids(model, 1, 1, seed), cache=plain))
    return statistics.median(ratios[4:])


def lookup_gain(text: Any) -> str:
    model, tokenizer = KimiK3ForConditionalGeneration.from_pretrained(MODEL), TikTokenTokenizer.from_pretrained(MODEL)
    inputs = (
        tokenizer(text) if isinstance(text, str) else tokenizer.apply_chat_template(text, add_generation_prompt=True)
    )
    ids, options = torch.tensor([inputs["input_ids"]]), {"do_sample": False, "max_new_tokens": 200}
    ways: list[dict[str, Any]] = [options, options | {"prompt_lookup_num_tokens": 4}]
    rounds = [[timed(model.generate, ids, **way) for way in ways] for _ in range(9)]
    plain, drafted = map(statistics.median, zip(*rounds, strict=True))
    passes = []
    with model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        tokens = model.generate(ids, **ways[1]).shape[1] - ids.shape[1]
    speeds = f"{tokens / plain:.0f} to {tokens / drafted:.0f} tokens/s"
    return f"{tokens} tokens in {len(passes)} passes, {speeds}, {plain / drafted:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--preset", default="slice")
    parser.add_argument("--rounds", type=int, default=3, help="of the second turn")
    args = parser.parse_args()
    for name, text in TEXTS.items():
        print(f"Prompt lookup on the demo model, {name}: {lookup_gain(text)}")
    warm((folder := make_checkpoint(args.work / args.preset, args.preset, [])).glob("*.safetensors"))
    model = KimiK3ForConditionalGeneration.from_pretrained(folder)
    print(f"Checking four drafted tokens: {draft_cost(model):.2f} decoding steps")
    for seed in range(args.rounds):
        cold, reused = second_turn(model, seed)
        print(f"Second turn of 50 tokens after 2,000: {reused:.2f} s, against {cold:.1f} s cold, {cold / reused:.1f}×")


if __name__ == "__main__":
    main()
