"""Reading an image, and cutting it into the patches that the vision tower takes. Only this file needs Pillow."""

import contextlib
import copy
import io
import math
import os
import struct
import urllib.request
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..publisher import PROCESSING, staged_beside_model, write_processor
from .image_settings import DEFAULT_SETTINGS, MERGE_SIZE, check_values, draw_background, refuse_unsupported

try:
    from PIL import ExifTags, Image, ImageOps
except ImportError:
    Image = None  # type: ignore[assignment]

MAX_PIXELS = 1 << 27
# Pillow would start another program for some of the other formats that it knows.
ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
URL_PREFIXES = ("data:", "http://", "https://", "file://")
URL_TIMEOUT_SECONDS = 60
MAX_CHANNELS = 4

# Pillow garbles these modes when it resizes them, or loses their alpha, so they are converted first.
SAFER_MODES = {"PA": "RGBA", "LAB": "RGB", "La": "LA", "RGBa": "RGBA"}


class LazyImage:
    """An image that has been opened but not decoded, so that its size can be checked first.

    The source is a Pillow image, a uint8 array or tensor, bytes, an open file, a path or a URL. Whatever is wrong with
    it raises a ValueError that names it.
    """

    def __init__(self, source: object) -> None:
        if Image is None:
            raise ValueError("Images need Pillow: pip install pillow")
        if isinstance(source, io.IOBase):
            source = source.read()
        if not isinstance(source, Image.Image | np.ndarray | Tensor | bytes | str | os.PathLike):
            raise ValueError(f"An image must be a Pillow image, an array, bytes, a path or a URL, not {source!r:.80}")

        has_name = isinstance(source, str | os.PathLike) and not str(source).startswith("data:")
        self.description = f"The image {source!s:.200}" if has_name else "An image"
        with self._explaining_errors():
            self.image = _open_image(source)
        width, height = self.image.size
        if not 0 < width * height <= MAX_PIXELS:
            raise ValueError(f"{self.description} has {width} x {height} pixels. The limit is {MAX_PIXELS:,}")

    def decode(self) -> "Image.Image":
        """Return the pixels upright, with values from 0 to 255. A caller's image is not changed.

        The image keeps its mode, since the release resizes before it converts, and the result depends on the mode.
        """
        with self._explaining_errors():
            self.image.load()
            image = _apply_orientation(self.image)
            if image.mode.startswith(("I", "F")):
                return _limit_grey_to_bytes(image)
            if image.mode in SAFER_MODES:
                return image.convert(SAFER_MODES[image.mode])
            return image

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn the many errors that Pillow raises for a bad image into one ValueError."""
        try:
            # `MAX_PIXELS` takes the place of Pillow's warning about large images.
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                yield
        except Image.DecompressionBombError:
            raise ValueError(f"{self.description} has more than the limit of {MAX_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"{self.description} is damaged, or is none of {', '.join(ALLOWED_FORMATS)}") from None
        except (OSError, ValueError, SyntaxError, TypeError, EOFError, struct.error) as error:
            raise ValueError(f"{self.description} cannot be read: {error}") from error


def _open_image(source: "Image.Image | np.ndarray | Tensor | bytes | str | os.PathLike[str]") -> "Image.Image":
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray | Tensor):
        return _image_from_array(source)
    data = _read_bytes(source)
    # Pillow raises for a format that it was built without.
    formats = [name for name in ALLOWED_FORMATS if name in Image.registered_extensions().values()]
    return Image.open(io.BytesIO(data), formats=formats)


def _read_bytes(source: bytes | str | os.PathLike[str]) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str) and source.startswith(URL_PREFIXES):
        with urllib.request.urlopen(source, timeout=URL_TIMEOUT_SECONDS) as response:
            return response.read()
    return Path(source).expanduser().read_bytes()


def _image_from_array(source: np.ndarray | Tensor) -> "Image.Image":
    """Convert `[height, width]`, `[height, width, channels]` or torchvision's `[channels, height, width]`."""
    array = np.asarray(source.cpu() if isinstance(source, Tensor) else source)
    if array.ndim == 3:
        may_be_channels_first = array.shape[0] <= MAX_CHANNELS
        may_be_channels_last = array.shape[2] <= MAX_CHANNELS
        # Where both fit, a tensor follows torchvision's layout, and a NumPy array follows Pillow's.
        if may_be_channels_first and (isinstance(source, Tensor) or not may_be_channels_last):
            array = np.moveaxis(array, 0, -1)

    has_channels = array.ndim == 3 and 1 <= array.shape[2] <= MAX_CHANNELS
    if array.dtype != np.uint8 or not (array.ndim == 2 or has_channels):
        raise ValueError(f"an array must be uint8 with up to four channels, not {array.dtype} of {array.shape}")
    if has_channels and array.shape[2] == 1:
        array = array[..., 0]
    return Image.fromarray(array)


def _apply_orientation(image: "Image.Image") -> "Image.Image":
    """Rotate or mirror an image as its EXIF tag asks."""
    with contextlib.suppress(SyntaxError, struct.error):  # A damaged tag should not spoil good pixels.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def _limit_grey_to_bytes(image: "Image.Image") -> "Image.Image":
    """Scale a grey image of 16 or 32 bits to 8, where the release would turn nearly all of it white or black."""
    values = np.asarray(image)
    white = _find_white_level(image.mode, values)
    if white == 255:
        # Pillow misreads the other byte orders of 16 bits when it resizes them.
        return image.convert("I") if image.mode in ("I;16B", "I;16N") else image
    grey = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _find_white_level(mode: str, values: np.ndarray) -> int:
    """Return the value that means white. These modes fix none, so take the lowest usual one that fits."""
    usual_levels = [1, 255, 65535] if mode == "F" else [255, 65535]
    min_value = values.min()
    max_value = values.max()
    for level in usual_levels:
        if min_value >= 0 and max_value <= level:
            return level
    raise ValueError(f"its values run from {min_value} to {max_value}. Scale them to bytes")


def _to_rgb(image: "Image.Image", background_config: Mapping[str, Any] | None) -> "Image.Image":
    """Convert an image to RGB, with a background behind whatever is transparent."""
    # The release takes an RGB image as it is, even if that names one of its colours as transparent.
    if image.mode == "RGB" or not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    if background_config is None:
        return image.convert("RGB")

    # The release blends in float32 and rounds down. Pillow's own blending rounds to the nearest.
    pixels = np.asarray(image)
    opacity = pixels[..., 3:].astype(np.float32) / 255
    blended = opacity * pixels[..., :3]
    blended += (1 - opacity) * draw_background(background_config, *image.size)[..., None]
    return Image.fromarray(blended.astype(np.uint8))


class ImageProcessor:
    """Scales an image down to the limits, pads it to whole tokens, and cuts it into square patches.

    `settings` are those under `media_proc_cfg` in preprocessor_config.json:

    - `patch_size` is the side of a patch, in pixels.
    - `in_patch_limit` is the number of patches above which an image is scaled down.
    - `patch_limit_on_one_side` is the same limit for its width and for its height.
    - `image_mean` and `image_std` normalize each colour, once it runs from 0 to 1.
    - `transparent_bg_config` describes the background. With None, transparency is dropped.
    - `transparent_bg_fill_stage` says whether the background is filled in before or after scaling.

    An unsupported setting is refused only when an image comes, so that the checkpoint still serves for text.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = copy.deepcopy(DEFAULT_SETTINGS | dict(settings))
        check_values(self.settings)
        self.in_patch_limit: int = self.settings["in_patch_limit"]
        self.patch_limit_on_one_side: int = self.settings["patch_limit_on_one_side"]
        self.patch_size: int = self.settings["patch_size"]
        self.image_mean: list[float] = self.settings["image_mean"]
        self.image_std: list[float] = self.settings["image_std"]
        self.transparent_bg_config: dict[str, Any] | None = self.settings["transparent_bg_config"]
        self.transparent_bg_fill_stage: str = self.settings["transparent_bg_fill_stage"]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        # The attributes may have been changed since the settings were read.
        settings = self.settings | {key: getattr(self, key) for key in DEFAULT_SETTINGS}
        with staged_beside_model(Path(save_directory), PROCESSING) as scratch:
            write_processor(scratch, {"media_proc_cfg": settings}, is_copy=False)

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square of patches that becomes one token."""
        return MERGE_SIZE * self.patch_size

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """Return an image's width and height once it is within the limits. No image is scaled up."""
        num_patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        area_scale = math.sqrt(self.in_patch_limit / num_patches)
        side_scale = self.patch_size * self.patch_limit_on_one_side / max(width, height)
        scale = min(1, area_scale, side_scale)
        return max(1, int(width * scale)), max(1, int(height * scale))

    def tokens(self, width: int, height: int) -> int:
        """Count the tokens that an image of this size takes in a prompt."""
        width, height = self.scaled_size(width, height)
        return math.ceil(width / self.token_side) * math.ceil(height / self.token_side)

    def to_patches(self, image: "Image.Image") -> Tensor:
        """Turn a result of `LazyImage.decode` into normalized patches, `[rows, columns, 3, patch_size, patch_size]`."""
        refuse_unsupported(self.settings)
        if self.transparent_bg_fill_stage == "before_resize":
            image = _to_rgb(image, self.transparent_bg_config)
        # For a palette or a single bit, Pillow takes the nearest pixel whatever the filter, and so does the release.
        image = image.resize(self.scaled_size(*image.size), Image.Resampling.BICUBIC)
        image = _to_rgb(image, self.transparent_bg_config)

        pixels = torch.from_numpy(np.array(image))  # [height, width, 3]
        right_padding = -image.width % self.token_side
        bottom_padding = -image.height % self.token_side
        pixels = F.pad(pixels, (0, 0, 0, right_padding, 0, bottom_padding))  # The padding is black.

        # This gives [rows, patch_size, columns, patch_size, 3].
        pixels = pixels.unflatten(1, (-1, self.patch_size)).unflatten(0, (-1, self.patch_size))
        patches = pixels.permute(0, 2, 4, 1, 3).contiguous()
        mean = torch.tensor(self.image_mean, device="cpu").view(3, 1, 1)
        std = torch.tensor(self.image_std, device="cpu").view(3, 1, 1)
        return patches.float().div_(255).sub_(mean).div_(std)
