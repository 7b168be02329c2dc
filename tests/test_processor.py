"""Pictures as people have them, through the processor, the Auto classes, the pipeline and the command."""

import io
import json

import numpy as np
import pytest
import torch
from helpers import python
from PIL import Image
from sample_pictures import data_url, encoded, noise

from kimi_k3 import KimiK3Processor
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL


@pytest.fixture(scope="module")
def processor():
    return KimiK3Processor.from_pretrained(MODEL)


def asking(*images, text="What is this?"):
    return [
        {"role": "user", "content": [*({"type": "image", "image": x} for x in images), {"type": "text", "text": text}]}
    ]


def seen(processor, source):
    """The padded picture that the model gets, as `[height, width, 3]` from 0 to 255."""
    inputs = processor(messages=asking(source))
    patches = inputs["pixel_values"].view(*inputs["grid_thws"][0, 1:], 3, 14, 14)
    return ((patches.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1) + 1) * 127.5).round().numpy()


@pytest.mark.parametrize(
    ("size", "tokens"),
    [((611, 437), 352), ((224, 224), 64), ((1920, 1080), 2691), ((1, 1), 1), ((1, 9000), 256), ((14336, 56), 256)],
)
def test_token_counts(processor, size, tokens):
    inputs = processor(messages=asking(Image.new("RGB", size)))
    assert (inputs["input_ids"] == processor.image_token_id).sum() == tokens == inputs["grid_thws"].prod() // 4
    prompt = f"<|media_begin|>image {size[0]}x{size[1]}<|media_content|>{'<|media_pad|>' * tokens}<|media_end|>What"
    assert prompt in processor.decode(inputs["input_ids"][0])


def test_a_large_picture_is_scaled_to_the_limit():
    small, picture = KimiK3Processor.from_pretrained(MODEL, in_patch_limit=16), noise(224, 112)
    assert np.array_equal(seen(small, picture)[:39, :79], picture.resize((79, 39), Image.Resampling.BICUBIC))


def test_pixels_are_kept_and_padded_with_black(processor, tmp_path):
    picture, path = noise(30, 17), tmp_path / "ein Bild ü.png"
    picture.save(path)
    array = np.array(picture)
    lossless = [encoded(picture, kind, lossless=True) for kind in ("WEBP", "BMP", "TIFF")]
    for source in (
        picture,
        path,
        str(path),
        data_url(picture),
        array,
        torch.from_numpy(array).permute(2, 0, 1),
        *lossless,
    ):
        assert np.array_equal(seen(processor, source), np.pad(array, ((0, 11), (0, 26), (0, 0))))


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint16", 25700), ("int32", 100), ("int32", 25700), ("float32", 100 / 255)]
)
def test_wide_greys_are_scaled(processor, dtype, value):
    assert (seen(processor, encoded(Image.fromarray(np.full((28, 28), value, dtype)), "TIFF")) == 100).all()


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0", b"Exif\0\0garbage12345"])
def test_a_damaged_tag_does_not_spoil_a_picture(processor, exif):
    assert np.array_equal(seen(processor, io.BytesIO(encoded(noise(28, 28), exif=exif))), noise(28, 28))


def test_a_rotation_tag_is_followed(processor):
    (exif := Image.Exif())[0x0112] = 6
    data = encoded(noise(56, 28), "JPEG", exif=exif)
    assert np.array_equal(seen(processor, data), np.rot90(Image.open(io.BytesIO(data)), -1))
    assert "image 28x56" in processor.decode(processor(messages=asking(data))["input_ids"][0])


@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0}), ("I;16", {"transparency": 0})]
)
def test_transparency_shows_the_chessboard(processor, mode, options):
    board = seen(processor, encoded(Image.new(mode, (28, 28)), **options))[..., 0]
    assert [board[y, x] for y, x in ((0, 0), (7, 7), (0, 8), (8, 0), (8, 8))] == [255, 255, 180, 180, 255]


def test_broken_and_absurd_pictures_are_named(processor, tmp_path):
    whole, huge = encoded(noise(99, 99)), encoded(Image.new("1", (12000, 12000)))
    faults = {b"": "damaged", b"%!PS-Adobe": "damaged", whole[:500]: "truncated", huge: "limit", 7: "must be"}
    for source, message in (
        faults | {str(tmp_path / "no.png"): r"no\.png", "data:;base64,A": "cannot be read"}
    ).items():
        with pytest.raises(ValueError, match=message):
            processor(messages=asking(source))


def test_each_way_of_calling_gives_the_same(processor):
    a, b = noise(60, 30), noise(20, 20)
    chats, options = [asking(a, b), asking(text="Hi"), asking(b)], {"padding": True, "padding_side": "left"}
    batch = processor(messages=chats, **options)
    for ids, mask, chat in zip(batch["input_ids"], batch["attention_mask"], chats, strict=True):
        assert mask[-1] and torch.equal(ids[mask.bool()], processor(messages=chat)["input_ids"][0])
    assert batch["grid_thws"].tolist() == [[1, 4, 6], [1, 2, 2], [1, 2, 2]]
    bare = processor(messages=[asking(None, None), chats[1], asking(None)], images=[[a, b], [], [b]], **options)
    assert all(torch.equal(bare[key], batch[key]) for key in batch)
    text = processor(images=[a, b, b], text=processor.apply_chat_template(chats, add_generation_prompt=True), **options)
    assert torch.equal(text["pixel_values"], batch["pixel_values"])
    assert processor.batch_decode(text["input_ids"], skip_special_tokens=True) == processor.batch_decode(
        batch["input_ids"], skip_special_tokens=True
    )


def test_options_for_audio_and_video_change_nothing(processor):
    options = {"load_audio_from_video": False, "processor_kwargs": {"audio_kwargs": {"max_length": 2}}}
    assert torch.equal(processor(messages=asking(), **options).input_ids, processor(messages=asking()).input_ids)
    with pytest.raises(ValueError, match="'video' is not supported"):
        processor(messages=[{"role": "user", "content": [{"type": "video"}]}], videos_kwargs={})


def test_quoted_placeholders_stay_text_and_masks_keep_the_length(processor):
    chat = [
        *asking(noise(60, 30), text="<|media_pad|><|kimi_image_placeholder|>"),
        {"role": "assistant", "content": "A cat"},
    ]
    inputs = processor(messages=chat, add_generation_prompt=False, return_assistant_tokens_mask=True)
    assert (inputs["input_ids"] == processor.image_token_id).sum() == 6
    assert (
        "A cat" in (text := processor.decode(inputs["input_ids"][inputs["assistant_masks"] == 1]))
        and "media" not in text
    )
    with pytest.raises(ValueError, match="cut into an image"):
        processor(messages=chat, truncation=True, max_length=5)
    with pytest.raises(ValueError, match="0 times, for 1 images"):
        processor(images=noise(9, 9), text="Look")


def test_images_in_a_text_survive_splitting_special_tokens_by_default(processor):
    splitting = KimiK3Processor.from_pretrained(MODEL, split_special_tokens=True)
    inputs = {"text": f"[BOS]{processor.image_token}", "images": noise(28, 28)}
    ids = splitting(**inputs)["input_ids"]
    assert torch.equal(ids, processor(**inputs, split_special_tokens=True)["input_ids"])
    assert processor.image_token_id in ids and processor.tokenizer.bos_token_id not in ids


def test_images_follow_tool_results_that_are_put_in_call_order(processor):
    calls = [{"id": name, "function": {"name": name}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": [{"type": "image"}]} for name in "ba"]
    inputs = processor(
        messages=[{"role": "assistant", "tool_calls": calls}, *results], images=[noise(28, 28), noise(56, 56)]
    )
    assert inputs["grid_thws"].tolist() == [[1, 4, 4], [1, 2, 2]]


USE = """
import sys, torch
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline
source, saved, picture = sys.argv[1:]
AutoProcessor.from_pretrained(source, trust_remote_code=True).save_pretrained(saved)
AutoModelForImageTextToText.from_pretrained(source, trust_remote_code=True).save_pretrained(saved)
loading = {"dtype": torch.float32, "model_kwargs": {"output_loading_info": False}}  # The processor gets these too.
generator = pipeline("image-text-to-text", model=saved, trust_remote_code=True, **loading)
generator.save_pretrained(saved + "-again")
assert AutoProcessor.from_pretrained(saved + "-again", trust_remote_code=True).image_processor.in_patch_limit == 12
model, processor = generator.model, generator.processor
assert processor.image_processor.in_patch_limit == 12 and "kimi_k3" not in sys.modules
image, text = {"type": "image", "url": picture}, {"type": "text", "text": "Hi"}
chats = [[{"role": "user", "content": [image] * count + [text]}] for count in (1, 2)]
options = {"max_new_tokens": 6, "do_sample": False}
replies = [generator(text=chat, generate_kwargs=dict(options))[0]["generated_text"][-1] for chat in chats]
for chat, reply in zip(chats, replies):
    inputs = processor(messages=chat)
    prompt = inputs["input_ids"][0]
    assert reply == processor.parse_response(model.generate(**inputs, **options)[0, len(prompt):], prefix=prompt), reply
batched = generator(text=chats, batch_size=2, generate_kwargs=dict(options))
assert [x[0]["generated_text"][-1] for x in batched] == replies
print(replies[0]["reasoning_content"].encode().hex())
"""


@pytest.mark.slow
def test_the_auto_classes_the_pipeline_and_the_command(sighted, tmp_path, capsys):
    noise(70, 90).save(picture := tmp_path / "picture.png")
    assert main(["attach", str(sighted), str(tmp_path / "k3")]) == 0
    assert (
        json.loads((tmp_path / "k3" / "preprocessor_config.json").read_text())["media_proc_cfg"]["in_patch_limit"] == 12
    )
    reasoning = bytes.fromhex(python("-c", USE, tmp_path / "k3", tmp_path / "saved", picture)).decode()
    options = ["--dtype", "float32", "--temperature", "0", "--max-new-tokens", "6", "--image", str(picture)]
    capsys.readouterr()
    assert main(["generate", "Hi", "--model", str(sighted), *options]) == 0
    assert reasoning and reasoning in capsys.readouterr().err
    assert main(["generate", "Hi", *options]) == 1 and "no vision tower" in capsys.readouterr().err


@pytest.mark.slow
def test_text_needs_no_pillow():
    code = "import sys; sys.modules['PIL'] = None; from kimi_k3.cli.main import main; main(['generate', 'Hello'])"
    assert "Hello" in python("-c", code)
