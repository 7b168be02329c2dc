"""The vision tower, and images in `forward` and `generate`."""

import pytest
import torch
from helpers import DATA, assert_equal, assert_same_gradients, gradients, greedy, load, logits, random_ids
from safetensors.torch import load_file

from kimi_k3 import KimiK3Cache, KimiK3ForCausalLM
from kimi_k3.network import vision

EXPECTED = {
    name.removeprefix("vision."): x for name, x in load_file(DATA / "tiny.safetensors").items() if "vision." in name
}
PLACEHOLDER, COUNTS = 149, (8, 9)
REPEATS = torch.ones(12, dtype=torch.long).masked_scatter(EXPECTED["input_ids"][0] == PLACEHOLDER, torch.tensor(COUNTS))
IDS = EXPECTED["input_ids"].repeat_interleave(REPEATS, dim=1)
IMAGES = {"pixel_values": EXPECTED["pixel_values"].float(), "grid_thws": EXPECTED["grid_thws"]}


def test_features_and_logits_match_the_released_code(model):
    with torch.no_grad():
        assert_equal(model.get_image_features(**IMAGES), EXPECTED["features"])
    assert_equal(logits(model, IDS, **IMAGES), EXPECTED["logits"])


@pytest.mark.parametrize(
    "options", [{}, {"prefill_chunk_size": 5}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str
)
@pytest.mark.mostly_slow
def test_with_a_cache_equals_without_and_each_image_is_encoded_once(model, options):
    patches, search = [], {"num_beams": options.get("num_beams", 1)}
    with model.vision_tower.register_forward_hook(lambda _, inputs, __: patches.append(len(inputs[0]))):
        assert torch.equal(
            greedy(model, IDS, **IMAGES, **options), greedy(model, IDS, use_cache=False, **IMAGES, **search)
        )
    assert sum(patches) == 2 * 68
    if not options:
        assert greedy(model, IDS, 1, **IMAGES)[0, -1] == EXPECTED["logits"][0, -1].argmax()


def test_a_padded_batch_equals_each_row_alone(model):
    second = {"pixel_values": IMAGES["pixel_values"][32:], "grid_thws": IMAGES["grid_thws"][1:]}
    ids = torch.cat([IDS, random_ids(1, 27), IDS])
    mask = (torch.arange(27) >= torch.tensor([[0], [4], [12]])).long()  # the last row's first image is masked out
    both = {key: torch.cat([IMAGES[key], second[key]]) for key in IMAGES}
    replies = greedy(model, ids, attention_mask=mask, **both)[:, -8:]
    alone = greedy(model, IDS, **IMAGES), greedy(model, ids[1:2, 4:]), greedy(model, IDS[:, 12:], **second)
    assert torch.equal(replies, torch.cat([x[:, -8:] for x in alone]))


def test_state_is_reused_only_for_the_same_images(model):
    store, other = model.prefix_store(), IMAGES | {"pixel_values": IMAGES["pixel_values"].clone()}
    other["pixel_values"][-1, 0, 0, 0] += 1
    spared = []
    for images in IMAGES, other, {}, IMAGES:
        before = store.reused_tokens
        assert torch.equal(greedy(model, IDS, prefixes=store, **images), greedy(model, IDS, **images))
        spared.append(store.reused_tokens - before)
    assert spared == [0, 0, 0, 26]
    first = greedy(model, IDS, cache=(cache := KimiK3Cache(model.config)), **IMAGES)
    with pytest.raises(ValueError, match="other tokens, images"):
        greedy(model, first, cache=cache, **other)
    assert torch.equal(greedy(model, first, cache=cache), greedy(model, IDS, 16, **IMAGES))


def test_gradients_reach_the_tower_with_and_without_checkpointing(checkpoint):
    plain, fast = (load(checkpoint(), backend=name).train() for name in ("torch", "cpu"))
    fast.gradient_checkpointing_enable()
    labels = IDS.masked_fill(IDS == PLACEHOLDER, -100)
    expected, found = (gradients(x, x(IDS, labels=labels, **IMAGES).loss) for x in (plain, fast))
    assert_same_gradients(found, expected)
    assert all(x.any() for name, x in found.items() if not name.startswith("language_model"))


def test_without_pixels_the_placeholder_is_a_token(model, checkpoint):
    text_only = KimiK3ForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    assert_equal(logits(model, IDS), logits(text_only, IDS))
    for reader in text_only, load(checkpoint("tiny-linear")):
        for call in logits, greedy:
            with pytest.raises(ValueError, match="no vision tower"):
                call(reader, IDS, **IMAGES)


@pytest.mark.parametrize(
    ("ids", "changes", "message"),
    [
        (EXPECTED["input_ids"], {}, "take 17 tokens, and input_ids holds 2"),
        (IDS, {"grid_thws": None}, "need grid_thws"),
        (IDS, {"grid_thws": torch.tensor([[1, 17, 4]])}, "even sides"),
        (IDS, {"pixel_values": IMAGES["pixel_values"][1:]}, r"shape \[68, 3, 14, 14\]"),
        (IDS, {"pixel_values": IMAGES["pixel_values"].byte()}, "float pixel_values"),
    ],
)
def test_pixels_that_do_not_fit_are_refused(model, ids, changes, message):
    for call in logits, greedy:
        with pytest.raises(ValueError, match=message):
            call(model, ids, **IMAGES | changes)


@torch.no_grad()
def test_slices_of_the_patches_give_the_same_features_and_no_hook_sees_them(model, monkeypatch):
    pixels = torch.randn(32, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    grids = torch.tensor([[1, 4, 6], [1, 2, 4]])
    whole = model.get_image_features(pixels, grids)
    monkeypatch.setattr(vision, "PATCHES_AT_A_TIME", 10)
    sizes = []
    rotate = vision.apply_rotary  # A patched method would count as a user's code, which sees no slices either.
    monkeypatch.setattr(vision, "apply_rotary", lambda x, rotary: sizes.append(len(x)) or rotate(x, rotary))
    assert_equal(model.get_image_features(pixels, grids), whole)
    assert sizes[:4] == [10, 10, 10, 2]
    sizes.clear()
    with model.vision_tower.encoder.blocks[0].wo.register_forward_hook(lambda *_: None):
        model.get_image_features(pixels, grids)
    assert sizes[0] == 32
