"""From a picture to its patches. Only this file needs Pillow."""

import contextlib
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

from ..configuration_kimi_k3 import MERGE_SIZE
from ..remote_code import write_processor

try:
    from PIL import ExifTags, Image, ImageOps
except ImportError:
    Image = None  # type: ignore[assignment]

SETTINGS: dict[str, Any] = {"in_patch_limit": 65536, "patch_limit_on_one_side": 512, "patch_size": 14}
MOST_PIXELS = 1 << 27
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")  # some others would start a program
SQUARE, LIGHT, DARK = 8, 255, 180  # the chessboard behind what is transparent
TIMEOUT = 60  # seconds, for a URL


class Picture:
    """A Pillow image, an array, bytes, a path or a URL. Its size is known before its pixels are decoded."""

    def __init__(self, source: Any) -> None:
        if Image is None:
            raise ValueError("Images need Pillow: pip install pillow")
        source = source.read() if isinstance(source, io.IOBase) else source
        if not isinstance(source, Image.Image | np.ndarray | Tensor | bytes | str | os.PathLike):
            raise ValueError(f"An image must be a Pillow image, an array, bytes, a path or a URL, not {source!r:.80}")
        is_named = isinstance(source, str | os.PathLike) and not str(source).startswith("data:")
        self.name = f"The image {source!s:.200}" if is_named else "An image"
        with self.reading():
            self.image = open_image(source)
        if not 0 < self.image.width * self.image.height <= MOST_PIXELS:
            raise ValueError(
                f"{self.name} has {self.image.width} x {self.image.height} pixels. The limit is {MOST_PIXELS:,}"
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                yield
        except Image.DecompressionBombError:
            raise ValueError(f"{self.name} has more than the limit of {MOST_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"{self.name} is damaged, or is none of {', '.join(FORMATS)}") from None
        except (OSError, ValueError, SyntaxError, TypeError, EOFError, struct.error) as error:
            raise ValueError(f"{self.name} cannot be read: {error}") from error

    def upright(self) -> Any:
        """As RGB, or as RGBA if it has transparency. The user's own image is not changed."""
        with self.reading():
            image = self.image
            image.load()
            with contextlib.suppress(SyntaxError, struct.error):  # a damaged tag, beside good pixels
                if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                    image = ImageOps.exif_transpose(image)
            image = narrowed(image) if image.mode.startswith(("I", "F")) else image
            return image.convert("RGBA" if image.has_transparency_data else "RGB")


def narrowed(image: Any) -> Any:
    """Greys of 16 or 32 bits as bytes. Pillow would clip them. Where the format has no range, the values give it."""
    values = np.asarray(image)
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    if not (top := next((top for top in ranges if 0 <= values.min() <= values.max() <= top), None)):
        raise ValueError(f"its values run from {values.min()} to {values.max()}. Scale them to bytes")
    grey = Image.fromarray(np.rint(values * np.float32(255 / top)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def open_image(source: Any) -> Any:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray | Tensor):
        array = np.asarray(source.cpu() if isinstance(source, Tensor) else source)
        if array.ndim == 3 and array.shape[0] <= 4 and (isinstance(source, Tensor) or array.shape[2] > 4):
            array = np.moveaxis(array, 0, -1)  # torchvision's layout
        if array.dtype != np.uint8 or array.shape[2:] not in [(), (1,), (2,), (3,), (4,)] or array.ndim < 2:
            raise ValueError(f"an array must be uint8 with up to four channels, not {array.dtype} of {array.shape}")
        return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    if isinstance(source, str) and source.startswith(("data:", "http://", "https://", "file://")):
        with urllib.request.urlopen(source, timeout=TIMEOUT) as reply:
            source = reply.read()
    data = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    return Image.open(
        io.BytesIO(data), formats=[name for name in FORMATS if name in Image.registered_extensions().values()]
    )


class ImageProcessor:
    """`settings` are those under `media_proc_cfg` in preprocessor_config.json."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = SETTINGS | dict(settings)
        for key in (key for key in SETTINGS if not isinstance(self.settings[key], int) or self.settings[key] < 1):
            raise ValueError(f"media_proc_cfg.{key} is {self.settings[key]!r}, and must be a positive integer")
        self.in_patch_limit, self.patch_limit_on_one_side, self.patch_size = (self.settings[key] for key in SETTINGS)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **_: Any) -> None:
        settings = self.settings | {key: getattr(self, key) for key in SETTINGS}
        write_processor(Path(save_directory), {"media_proc_cfg": settings})

    def resized(self, width: int, height: int) -> tuple[int, int]:
        size = self.patch_size
        by_area = math.sqrt(self.in_patch_limit / (max(1, width // size) * max(1, height // size)))
        scale = min(1, by_area, size * self.patch_limit_on_one_side / max(width, height))
        return max(1, int(width * scale)), max(1, int(height * scale))

    def tokens(self, width: int, height: int) -> int:
        return math.prod(-(-side // (MERGE_SIZE * self.patch_size)) for side in self.resized(width, height))

    def patches(self, image: Any) -> Tensor:
        """`[rows, columns, 3, size, size]` from -1 to 1, for an upright picture."""
        image, size = image.resize(self.resized(*image.size), Image.Resampling.BICUBIC), self.patch_size
        if image.mode == "RGBA":
            rows, columns = (np.arange(side) // SQUARE % 2 == 1 for side in (image.height, image.width))
            board = np.where(rows[:, None] ^ columns, np.uint8(DARK), np.uint8(LIGHT))
            image = Image.alpha_composite(Image.fromarray(board).convert("RGBA"), image).convert("RGB")
        right, bottom = (-side % (MERGE_SIZE * size) for side in image.size)
        pixels = F.pad(torch.from_numpy(np.array(image)), (0, 0, 0, right, 0, bottom))
        patches = pixels.unflatten(1, (-1, size)).unflatten(0, (-1, size)).permute(0, 2, 4, 1, 3)
        return patches.contiguous().float().div_(127.5).sub_(1)
