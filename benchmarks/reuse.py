"""Time a second turn, the check of a draft, and prompt lookup. docs/reuse.md has the results.

python benchmarks/reuse.py --work SCRATCH
"""

import argparse
import statistics
from pathlib import Path

import torch
from checkpoints import make_checkpoint, shard_paths
from machine import warm_page_cache
from transformers import PreTrainedModel
from workload import RandomTokens, random_ids, time_call

from kimi_k3 import KimiK3Cache, KimiK3ForConditionalGeneration, TikTokenTokenizer
from kimi_k3.demo import MODEL

Prompt = str | list[dict[str, str]]  # It is plain text or a chat.

LOOKUP_PROMPTS: dict[str, Prompt] = {
    "repeats": "The old man walked slowly down the road, and the dog came after him. " * 4,
    "a story": [{"role": "user", "content": "Tell me a story."}],
}
DRAFT_TOKENS = 4
WARM_UP_DRAFTS = 4
TIMED_DRAFTS = 20


def time_second_turn(model: PreTrainedModel, seed: int) -> tuple[float, float]:
    """Time the first token of a 50-token turn after 2,000 tokens, without a prefix store and then with one."""
    prefixes = model.prefix_store()
    prefixes.watches_model = False  # This is how the command and the server use it.
    options = {"do_sample": False, "eos_token_id": None}
    first_prompt = random_ids(model, 1, 1996, seed)
    first_prompt[0, 499::499] = model.generation_config.eos_token_id  # These stand for the ends of messages.
    history = model.generate(
        first_prompt, prefixes=prefixes, max_new_tokens=4, logits_processor=[RandomTokens(seed)], **options
    )

    second_prompt = torch.cat([history, random_ids(model, 1, 50, seed + 1)], dim=1)
    reused_seconds = time_call(model.generate, second_prompt, prefixes=prefixes, max_new_tokens=1, **options)
    cold_seconds = time_call(model.generate, second_prompt, max_new_tokens=1, **options)
    return cold_seconds, reused_seconds


@torch.no_grad()
def draft_cost(model: PreTrainedModel) -> float:
    """Time a pass over the last token and four drafted ones, and taking two back. The unit is one decoding step."""
    plain_cache = KimiK3Cache(model.config)
    model(random_ids(model, 1, 100, seed=0), cache=plain_cache, logits_to_keep=1)
    draft_cache = plain_cache.branch()
    draft_cache.activate_past_recording()

    ratios = []
    for seed in range(WARM_UP_DRAFTS + TIMED_DRAFTS):
        check_seconds = time_call(model, random_ids(model, 1, 1 + DRAFT_TOKENS, seed), cache=draft_cache)
        crop_seconds = time_call(draft_cache.crop, -2)
        step_seconds = time_call(model, random_ids(model, 1, 1, seed), cache=plain_cache)
        ratios.append((check_seconds + crop_seconds) / step_seconds)
    return statistics.median(ratios[WARM_UP_DRAFTS:])


def describe_lookup_gain(prompt: Prompt) -> str:
    """Time the demo model's reply without prompt lookup and with it."""
    model = KimiK3ForConditionalGeneration.from_pretrained(MODEL)
    tokenizer = TikTokenTokenizer.from_pretrained(MODEL)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt)
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
    input_ids = torch.tensor([inputs["input_ids"]])

    plain_options = {"do_sample": False, "max_new_tokens": 200}
    lookup_options = plain_options | {"prompt_lookup_num_tokens": DRAFT_TOKENS}
    plain_times = []
    lookup_times = []
    for _ in range(9):
        plain_times.append(time_call(model.generate, input_ids, **plain_options))
        lookup_times.append(time_call(model.generate, input_ids, **lookup_options))
    plain_seconds = statistics.median(plain_times)
    lookup_seconds = statistics.median(lookup_times)

    # Each pass calls the output head once.
    passes = []
    with model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        output_ids = model.generate(input_ids, **lookup_options)
    new_tokens = output_ids.shape[1] - input_ids.shape[1]
    speeds = f"{new_tokens / plain_seconds:.0f} to {new_tokens / lookup_seconds:.0f} tokens/s"
    return f"{new_tokens} tokens in {len(passes)} passes, {speeds}, {plain_seconds / lookup_seconds:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--preset", default="slice")
    parser.add_argument("--rounds", type=int, default=3, help="of the second turn")
    args = parser.parse_args()

    for name, prompt in LOOKUP_PROMPTS.items():
        print(f"Prompt lookup on the demo model, {name}: {describe_lookup_gain(prompt)}")

    folder = make_checkpoint(args.work / args.preset, args.preset)
    warm_page_cache(shard_paths(folder))
    model = KimiK3ForConditionalGeneration.from_pretrained(folder)
    print(f"Checking four drafted tokens: {draft_cost(model):.2f} decoding steps")
    for seed in range(args.rounds):
        cold, reused = time_second_turn(model, seed)
        print(f"Second turn of 50 tokens after 2,000: {reused:.2f} s, against {cold:.1f} s cold, {cold / reused:.1f}×")


if __name__ == "__main__":
    main()
