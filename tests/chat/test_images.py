"""The processor's pixels against the release's steps, written out plainly, and its settings."""

import io
import json
import math
import shutil

import numpy as np
import pytest
import torch
from helpers import load
from PIL import Image
from sample_pictures import encoded

from kimi_k3 import KimiK3Processor
from kimi_k3.demo import MODEL

CHESSBOARD = {
    "pattern": "chessboard",
    "chessboard_square_size": 8,
    "chessboard_square_on_top_left": True,
    "chessboard_white_value": 255,
    "chessboard_gray_value": 180,
}
SIZES = [(30, 17), (131, 97), (300, 9)]  # The limits below leave the first as it is, and each scales one other.
LIMITS = {"in_patch_limit": 12, "patch_limit_on_one_side": 8}


def chessboard(x, y):
    return 180 if (x // 8 + y // 8) % 2 else 255


def flattened(picture, background):
    # Newer versions of Pillow keep a palette's alphas in the palette, and older ones in `info`.
    has_clear_palette = picture.mode == "P" and picture.palette.mode == "RGBA"
    if picture.mode == "RGB" or not ("A" in picture.getbands() or "transparency" in picture.info or has_clear_palette):
        return picture.convert("RGB")
    rgba = np.array(picture.convert("RGBA"), np.float32)
    if background is None:
        return Image.fromarray(rgba[..., :3].astype(np.uint8))
    behind = np.array([[[background(x, y)] for x in range(picture.width)] for y in range(picture.height)], np.float32)
    alpha = rgba[..., 3:] / 255
    return Image.fromarray((alpha * rgba[..., :3] + (1 - alpha) * behind).astype(np.uint8))


def released(picture, background=chessboard, fill_first=False, mean=0.5, std=0.5):
    """Scale in the picture's own mode, blend, pad with black, normalize, and cut into patches row by row."""
    w, h = picture.size
    scale = min(1, math.sqrt(12 / (max(1, w // 14) * max(1, h // 14))), 14 * 8 / w, 14 * 8 / h)
    w = max(1, int(w * scale))
    h = max(1, int(h * scale))
    if fill_first:
        picture = flattened(picture, background)
    picture = flattened(picture.resize((w, h), Image.Resampling.BICUBIC), background)
    padded = np.pad(np.array(picture, np.float32), ((0, -h % 28), (0, -w % 28), (0, 0)))
    values = (padded / 255 - np.float32(mean)) / np.float32(std)
    corners = [(y, x) for y in range(0, values.shape[0], 14) for x in range(0, values.shape[1], 14)]
    return torch.from_numpy(np.stack([values[y : y + 14, x : x + 14].transpose(2, 0, 1) for y, x in corners]))


def sample(mode, size):
    rgba = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 4), dtype=np.uint8))
    if mode.startswith("I;16"):
        return rgba.convert("L").convert("I").convert(mode)
    return rgba.convert(mode) if mode in ("RGBA", "LA", "RGBa") else rgba.convert("RGB").convert(mode)


def pixel_values(processor, source, **options):
    return processor(images=source, text=processor.image_token, **options)["pixel_values"]


@pytest.fixture(scope="module")
def processor():
    return KimiK3Processor.from_pretrained(MODEL, **LIMITS)


@pytest.fixture
def with_file(tmp_path):
    """Return a function that loads a processor whose preprocessor_config.json has the given bytes or value."""
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(f"{MODEL}/{name}", tmp_path)

    def load(config):
        data = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "preprocessor_config.json").write_bytes(data)
        return KimiK3Processor.from_pretrained(tmp_path)

    return load


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
        *((mode, "TIFF", {}) for mode in ("CMYK", "YCbCr", "I", "F")),
        *((mode, "PNG", {"transparency": 0}) for mode in ("1", "L", "P", "I;16")),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("P", "GIF", {"transparency": 3}),
        ("RGB", "PNG", {"transparency": sample("RGB", SIZES[0]).getpixel((0, 0))}),
        ("CMYK", "JPEG", {}),
    ],
)
def test_every_mode_equals_the_release(processor, mode, kind, options):
    for size in SIZES:
        data = encoded(sample(mode, size), kind, **options)
        expected = released(Image.open(io.BytesIO(data)))
        assert torch.equal(pixel_values(processor, data), expected)
        assert torch.equal(pixel_values(processor, Image.open(io.BytesIO(data))), expected)


@pytest.mark.parametrize(("mode", "plain_mode"), [("PA", "RGBA"), ("RGBa", "RGBA"), ("LAB", "RGB"), ("I;16B", "I")])
def test_modes_that_pillow_cannot_resize_keep_their_picture(processor, mode, plain_mode):
    picture = sample(mode, SIZES[1])
    assert torch.equal(pixel_values(processor, picture), released(picture.convert(plain_mode)))


def test_sixteen_bits_show_what_eight_bits_do(processor):
    grey = sample("L", SIZES[1])
    wide = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    assert torch.equal(pixel_values(processor, encoded(wide)), released(grey))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"transparent_bg_config": CHESSBOARD, "transparent_bg_fill_stage": "after_resize"}, {}),
        ({"merge_kernel_size": 2, "fixed_output_tokens": None, "sample_fps": 8.0, "timestamp_mode": "mm:ss"}, {}),
        ({"transparent_bg_fill_stage": "before_resize"}, {"fill_first": True}),
        ({"transparent_bg_config": None}, {"background": None}),
        ({"transparent_bg_config": {"pattern": "white"}}, {"background": lambda x, y: 255}),
        ({"transparent_bg_config": {"pattern": "gray"}}, {"background": lambda x, y: 128}),
        ({"transparent_bg_config": {}}, {"background": lambda x, y: 0}),
        (
            {"transparent_bg_config": {"pattern": "chessboard", "chessboard_square_on_top_left": False}},
            {"background": lambda x, y: 255 if (x // 16 + y // 16) % 2 else 200},
        ),
        (
            {"transparent_bg_config": CHESSBOARD | {"chessboard_white_value": 9, "chessboard_square_size": 3}},
            {"background": lambda x, y: 180 if (x // 3 + y // 3) % 2 else 9},
        ),
        ({"image_mean": [0, 0.25, 1], "image_std": [1, 2, 0.25]}, {"mean": [0, 0.25, 1], "std": [1, 2, 0.25]}),
    ],
)
def test_settings_are_honoured_in_a_file_and_as_keywords(with_file, settings, expected):
    picture = sample("RGBA", SIZES[1])
    nested = with_file({"media_proc_cfg": LIMITS | settings})
    keywords = {key: value for key, value in settings.items() if key not in ("sample_fps", "timestamp_mode")}
    for each in (nested, with_file(LIMITS | settings), KimiK3Processor.from_pretrained(MODEL, **LIMITS, **keywords)):
        assert torch.equal(pixel_values(each, picture), released(picture, **expected))


def test_a_saved_model_keeps_its_processors_settings(sighted, tmp_path):
    model = load(sighted)
    model.save_pretrained(tmp_path)
    KimiK3Processor.from_pretrained(MODEL).tokenizer.save_pretrained(tmp_path)
    assert KimiK3Processor.from_pretrained(tmp_path).image_processor.in_patch_limit == 12
    KimiK3Processor.from_pretrained(sighted, in_patch_limit=8).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert KimiK3Processor.from_pretrained(tmp_path).image_processor.in_patch_limit == 8


def test_a_models_settings_replace_those_of_an_earlier_model_unless_they_were_edited(sighted, tmp_path):
    model = load(sighted, backend="torch")
    path = tmp_path / "preprocessor_config.json"

    def save_with(settings):
        model.processor_settings = settings
        model.save_pretrained(tmp_path)
        return json.loads(path.read_text())["in_patch_limit"] if path.exists() else None

    assert [save_with(settings) for settings in ({"in_patch_limit": 5}, None)] == [5, None]
    assert [save_with({"in_patch_limit": limit}) for limit in (6, 7)] == [6, 7]
    path.write_text(path.read_text().replace(": 7", ": 9"))
    assert save_with({"in_patch_limit": 8}) == 9


@pytest.mark.parametrize("size", SIZES[:2])
def test_alpha_in_a_palette_gets_the_background(processor, size):
    clear = Image.new("RGBA", size)
    assert torch.equal(pixel_values(processor, clear.quantize()), released(clear))


def test_keywords_that_change_no_picture_are_honoured(processor):
    picture = sample("RGB", SIZES[0])
    expected = pixel_values(processor, picture)
    assert torch.equal(pixel_values(processor, picture, do_rescale=None, do_normalize=True, device="cpu"), expected)
    chat = [{"role": "user", "content": [{"type": "image", "image": picture}]}]
    assert processor(messages=chat, device="meta", do_rescale=None)["pixel_values"].is_meta

    options = {"return_attention_mask": True, "return_token_type_ids": False, "padding": "max_length", "max_length": 99}
    chat = [{"role": "user", "content": "Hi"}]
    for side, ends in (("left", (0, 1)), ("right", (1, 0))):
        mask = processor.tokenizer.apply_chat_template(
            chat, thinking=False, padding_side=side, **options
        ).attention_mask
        assert (mask[0], mask[-1]) == ends


def test_changed_settings_are_saved(tmp_path):
    changed = KimiK3Processor.from_pretrained(MODEL, **LIMITS, transparent_bg_config=None)
    changed.image_processor.image_std = [1, 1, 1]
    changed.save_pretrained(tmp_path)
    picture = sample("RGBA", SIZES[1])
    assert torch.equal(pixel_values(KimiK3Processor.from_pretrained(tmp_path), picture), released(picture, None, std=1))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"media_proc_cfg": {"merge_kernel_size": 4}}, "merge_kernel_size"),
        ({"media_proc_cfg": {"fixed_output_tokens": 64}}, "fixed_output_tokens"),
        ({"media_proc_cfg": {"in_patch_limt": 64}}, "in_patch_limt"),
        ({"media_proc_cfg": {"transparent_bg_config": {"colour": 3}}}, "transparent_bg_config.colour"),
        ({"do_resize": False}, "do_resize"),
    ],
)
def test_an_unsupported_setting_refuses_images_but_not_text(with_file, config, name):
    loaded = with_file(config)
    assert loaded.decode(loaded(text="Hello")["input_ids"][0]) == "Hello"
    with pytest.raises(ValueError, match=f"preprocessor_config.json.*{name}"):
        pixel_values(loaded, sample("RGB", SIZES[0]))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b'{"media_proc_cfg": {},}', "line 1"),
        (b"", "line 1"),
        (b"\xe9", "UTF-8"),
        ([], "JSON object"),
        ({"media_proc_cfg": [["patch_size", 7]]}, "media_proc_cfg"),
        ({"media_proc_cfg": {"in_patch_limit": True}}, "in_patch_limit"),
        ({"media_proc_cfg": {"image_std": [1, 0, 1]}}, "image_std"),
        ({"media_proc_cfg": {"transparent_bg_config": {"pattern": "tartan"}}}, "pattern"),
        ({"media_proc_cfg": {"transparent_bg_fill_stage": "never"}}, "fill_stage"),
        ({"media_proc_cfg": {"in_patch_limit": 4}, "in_patch_limit": 8}, "in_patch_limit is 8"),
    ],
)
def test_a_bad_file_is_named(with_file, config, cause):
    with pytest.raises(ValueError, match=f"preprocessor_config.json.*{cause}"):
        with_file(config)


def test_a_broken_link_is_no_missing_file(with_file, tmp_path):
    (tmp_path / "preprocessor_config.json").symlink_to("gone")
    with pytest.raises(ValueError, match=r"preprocessor_config\.json"):
        KimiK3Processor.from_pretrained(tmp_path)


def test_keywords_are_honoured_or_refused(processor):
    picture = sample("RGB", SIZES[0])
    chat = [{"role": "user", "content": [{"type": "image", "image": picture}]}]
    for name in ("max_pixels", "do_resize", "in_patch_limt"):
        with pytest.raises(ValueError, match=name):
            KimiK3Processor.from_pretrained(MODEL, **{name: 1})
        with pytest.raises(ValueError, match=name):
            pixel_values(processor, picture, **{name: 1})
    for options in ({"do_resize": False}, {"images_kwargs": {"do_resize": False}}):
        with pytest.raises(ValueError, match="do_resize"):
            pixel_values(processor, picture, **options)
        with pytest.raises(ValueError, match="do_resize"):
            processor.apply_chat_template(chat, tokenize=True, processor_kwargs=options)
    for part in ({"image": picture, "max_pixels": 9}, {"image_url": {"url": picture, "detail": "low"}}):
        with pytest.raises(ValueError, match=r"max_pixels|detail"):
            processor(messages=[{"role": "user", "content": [{"type": "image", **part}]}])

    grouped = processor(text="Hi", videos=None, text_kwargs={"padding": "max_length", "max_length": 9})
    assert grouped["input_ids"].shape == (1, 9)
    options = {"return_token_type_ids": True, "return_special_tokens_mask": True}
    inputs = processor(messages=chat, **options)
    assert inputs["token_type_ids"].shape == inputs["special_tokens_mask"].shape == inputs["input_ids"].shape
