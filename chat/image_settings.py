"""The settings of preprocessor_config.json: their released values, and which others are honoured or refused."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from transformers.processing_utils import ImagesKwargs

from ..publisher import COPY_CHECKSUM_KEY

# A square of patches with this side becomes one token. The config's file has the same number, but is not imported,
# because saving a processor would then replace that file beside a model of another version.
MERGE_SIZE = 2

# These are the released values of the settings that `ImageProcessor` describes.
DEFAULT_SETTINGS: dict[str, Any] = {
    "in_patch_limit": 65536,
    "patch_limit_on_one_side": 512,
    "patch_size": 14,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "transparent_bg_config": {
        "pattern": "chessboard",
        "chessboard_square_size": 8,
        "chessboard_square_on_top_left": True,
        "chessboard_white_value": 255,
        "chessboard_gray_value": 180,
    },
    "transparent_bg_fill_stage": "after_resize",
}
# The vision tower works only with these values.
FIXED_SETTINGS = {"merge_kernel_size": MERGE_SIZE, "fixed_output_tokens": None}
# These apply only to video, which is refused, or they name classes.
IDLE_SETTINGS = frozenset(
    {"in_patch_limit_each_frame", "in_patch_limit_video", "max_num_frames_each_video", "num_frames_per_chunk"}
    | {"sample_fps", "temporal_merge_kernel_size", "timestamp_mode", "config_type"}
)
# These describe the file, and are no settings.
FILE_KEYS = ("auto_map", "processor_class", "image_processor_type", COPY_CHECKSUM_KEY)

# Other models' processors take these in a call, or in a content part.
IMAGE_KEYWORDS = frozenset(
    {*DEFAULT_SETTINGS, *FIXED_SETTINGS, *ImagesKwargs.__annotations__}
    | {"min_pixels", "max_pixels", "resized_height", "resized_width"}
)
# These steps are always taken, so a call may ask for them.
FIXED_STEPS = ("do_convert_rgb", "do_rescale", "do_normalize")

# The release's code fills the gaps in a `transparent_bg_config` from these, which differ from its file's values.
BACKGROUND_DEFAULTS: dict[str, Any] = {
    "pattern": "black",
    "chessboard_square_size": 16,
    "chessboard_square_on_top_left": True,
    "chessboard_white_value": 255,
    "chessboard_gray_value": 200,
}
PLAIN_BACKGROUNDS = {"white": 255, "black": 0, "gray": 128}

Rule = tuple[Callable[[Any], bool], str]  # This is a test of a value, and the words for the values that pass it.


def _one_of(*choices: str) -> Rule:
    return lambda value: value in choices, f"one of {choices}"


def _three_numbers(above: float) -> Callable[[Any], bool]:
    def test(values: Any) -> bool:
        if not isinstance(values, list | tuple) or len(values) != 3:
            return False
        return all(type(value) in (int, float) and above < value < math.inf for value in values)

    return test


_POSITIVE_INTEGER: Rule = (lambda value: type(value) is int and value > 0, "a positive integer")
_BYTE: Rule = (lambda value: type(value) is int and 0 <= value <= 255, "an integer from 0 to 255")
_RULES: dict[str, Rule] = {
    "in_patch_limit": _POSITIVE_INTEGER,
    "patch_limit_on_one_side": _POSITIVE_INTEGER,
    "patch_size": _POSITIVE_INTEGER,
    "image_mean": (_three_numbers(above=-math.inf), "three numbers"),
    "image_std": (_three_numbers(above=0), "three positive numbers"),
    "transparent_bg_config": (lambda value: isinstance(value, dict | None), "an object or null"),
    "transparent_bg_fill_stage": _one_of("before_resize", "after_resize"),
}
_BACKGROUND_RULES: dict[str, Rule] = {
    "pattern": _one_of("chessboard", *PLAIN_BACKGROUNDS),
    "chessboard_square_size": _POSITIVE_INTEGER,
    "chessboard_square_on_top_left": (lambda value: isinstance(value, bool), "true or false"),
    "chessboard_white_value": _BYTE,
    "chessboard_gray_value": _BYTE,
}


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a preprocessor_config.json. The release nests them, and other programs do not."""
    nested = config.get("media_proc_cfg", {})
    if not isinstance(nested, dict):
        raise ValueError(f"media_proc_cfg is {nested!r}, and must be an object")
    settings = {key: value for key, value in config.items() if key not in (*FILE_KEYS, "media_proc_cfg")}
    for key in settings.keys() & nested.keys():
        if settings[key] != nested[key]:
            raise ValueError(f"{key} is {settings[key]!r}, but media_proc_cfg.{key} is {nested[key]!r}")
    settings |= nested
    check_values(settings)
    return settings


def check_values(settings: Mapping[str, Any]) -> None:
    """Raise a ValueError if one of the settings that are honoured has a value that makes no sense."""
    _apply_rules(_RULES, settings, prefix="")
    background = settings.get("transparent_bg_config") or {}
    _apply_rules(_BACKGROUND_RULES, background, prefix="transparent_bg_config.")


def _apply_rules(rules: Mapping[str, Rule], settings: Mapping[str, Any], prefix: str) -> None:
    for key, (is_valid, description) in rules.items():
        if key in settings and not is_valid(settings[key]):
            raise ValueError(f"{prefix}{key} is {settings[key]!r}, and must be {description}")


def refuse_unsupported(settings: Mapping[str, Any]) -> None:
    """Raise a ValueError that names the settings which would have no effect on an image."""
    unsupported = []
    for key, value in settings.items():
        is_fixed_value = key in FIXED_SETTINGS and value == FIXED_SETTINGS[key]
        if not (key in DEFAULT_SETTINGS or key in IDLE_SETTINGS or is_fixed_value):
            unsupported.append(f"{key}={value!r}")
    background = settings["transparent_bg_config"] or {}
    unsupported += [f"transparent_bg_config.{key}" for key in background if key not in BACKGROUND_DEFAULTS]
    if unsupported:
        raise ValueError(f"The image settings (preprocessor_config.json) cannot have {', '.join(unsupported)}")


def draw_background(config: Mapping[str, Any], width: int, height: int) -> np.ndarray:
    """Return the grey levels `[height, width]` that a `transparent_bg_config` puts behind an image."""
    config = BACKGROUND_DEFAULTS | dict(config)
    if config["pattern"] in PLAIN_BACKGROUNDS:
        return np.full((height, width), PLAIN_BACKGROUNDS[config["pattern"]], np.uint8)
    is_odd_row = np.arange(height) // config["chessboard_square_size"] % 2 == 1
    is_odd_column = np.arange(width) // config["chessboard_square_size"] % 2 == 1
    is_like_top_left = is_odd_row[:, None] == is_odd_column
    is_white = is_like_top_left == config["chessboard_square_on_top_left"]
    return np.where(is_white, np.uint8(config["chessboard_white_value"]), np.uint8(config["chessboard_gray_value"]))
