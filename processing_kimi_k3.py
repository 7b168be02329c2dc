"""Kimi-K3's processor: chats or texts with pictures become ids, with one placeholder for each row of features."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import BatchFeature, ProcessorMixin
from transformers.utils import cached_file

from .chat.chat_format import IMAGE_PLACEHOLDER, as_chats, image_parts
from .chat.pictures import SETTINGS, ImageProcessor, Picture
from .configuration_kimi_k3 import MERGE_SIZE
from .remote_code import PROCESSOR_FILE
from .tokenization_kimi import TikTokenTokenizer

PAD = "<|media_pad|>"
IMAGE_PROMPT = "<|media_begin|>image {}x{}<|media_content|>" + PAD + "<|media_end|>"
SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder")
TOKENIZER_OPTIONS = ("padding_side", "truncation_side", "model_max_length", "split_special_tokens")
SHAPE_OPTIONS = ("padding", "padding_side", "truncation", "max_length", "pad_to_multiple_of", "return_attention_mask")


class KimiK3Processor(ProcessorMixin):
    image_token = IMAGE_PLACEHOLDER
    model_input_names = ["input_ids", "attention_mask", "pixel_values", "grid_thws"]

    def __init__(self, tokenizer: TikTokenTokenizer, media_proc_cfg: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.chat_template = tokenizer, tokenizer.chat_template
        self.image_processor = ImageProcessor(media_proc_cfg or {})
        self.image_token_id = tokenizer.convert_tokens_to_ids(PAD)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> "KimiK3Processor":
        """Keywords for an image setting, such as `in_patch_limit`, change it. Those for a model are ignored."""
        source, hub = pretrained_model_name_or_path, take(kwargs, HUB_OPTIONS)
        path = cached_file(source, PROCESSOR_FILE, _raise_exceptions_for_missing_entries=False, **hub)
        try:
            settings = dict(json.loads(Path(path).read_bytes()).get("media_proc_cfg", {})) if path else {}
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a JSON object with the settings under media_proc_cfg: {error}") from error
        tokenizer = TikTokenTokenizer.from_pretrained(source, **hub, **take(kwargs, TOKENIZER_OPTIONS))
        tokenizer.padding_side = tokenizer.init_kwargs.get("padding_side", "left")  # as batches need in `generate`
        return cls(tokenizer, settings | take(kwargs, SETTINGS))

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **_: Any) -> list[str]:
        if push_to_hub:
            raise ValueError("Save first, then call processor.push_to_hub(repo_id)")
        files = self.tokenizer.save_pretrained(save_directory)
        self.image_processor.save_pretrained(save_directory)
        return [*files, str(Path(save_directory, PROCESSOR_FILE))]

    def __call__(
        self, images: Any = None, text: Any = None, messages: Any = None, return_tensors: Any = "pt", **kwargs: Any
    ) -> BatchFeature:
        """Either `messages`, which get a generation prompt, or `text` with an `image_token` for each of `images`."""
        if (text is None) == (messages is None):
            raise ValueError("Pass either messages=, or text= with its images=")
        if messages is not None:
            kwargs.setdefault("add_generation_prompt", not kwargs.get("continue_final_message"))
            options = {"tokenize": True, "return_dict": True, "return_tensors": return_tensors}
            return self.apply_chat_template(messages, images=images, **options | kwargs)
        shape, sources = take_shape(kwargs), list(flattened(images))
        texts = [part.split(self.image_token) for part in ([text] if isinstance(text, str) else text)]
        if (wanted := sum(len(parts) - 1 for parts in texts)) != len(sources):
            raise ValueError(
                f"The text holds {self.image_token} {wanted} times, for {len(sources)} images. "
                "To ask about an image, pass a chat with a part of the type 'image'"
            )
        if any(PAD in part for parts in texts for part in parts) and sources:
            raise ValueError(f"The text holds {PAD}, which the processor writes itself. Use {self.image_token}")
        (prompts, patches), rows = self.read(sources), []
        for parts in texts:
            rows.append(self.tokenizer.encode(parts[0], **kwargs))
            for part in parts[1:]:
                rows[-1] += self.tokenizer.encode(prompts.pop(0)) + self.tokenizer.encode(part, **kwargs)
        return self.assemble([{"input_ids": row} for row in rows], patches, shape, return_tensors)

    def apply_chat_template(
        self,
        conversation: Any,
        chat_template: str | None = None,
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        return_tensors: Any = None,
        images: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The tokenizer's method, with the images in the messages. `images` are for the parts that hold none."""
        kwargs |= {"chat_template": chat_template, **(processor_kwargs or {})}
        if not tokenize:
            return self.tokenizer.apply_chat_template(conversation, tokenize=False, **kwargs)
        shape, spare, rows, patches = take_shape(kwargs), flattened(images), [], []
        for chat in as_chats(conversation)[0]:
            parts = image_parts(chat)
            placed = {place: source_in(part, spare) for place, part in sorted(parts)}
            prompts, own = self.read([placed[place] for place, _ in parts])
            rows.append(self.tokenizer.apply_chat_template(chat, image_prompts=prompts, **kwargs))
            patches += own
        if next(spare, None) is not None:
            raise ValueError("There are more images than parts of the type 'image' that hold none")
        inputs = self.assemble(rows, patches, shape, return_tensors)
        return inputs if return_dict else inputs["input_ids"]

    def read(self, sources: Sequence[Any]) -> tuple[list[str], list[torch.Tensor]]:
        prompts, patches = [], []
        for source in sources:
            image = (source if isinstance(source, Picture) else Picture(source)).upright()
            prompts.append(IMAGE_PROMPT.format(*image.size))
            patches.append(self.image_processor.patches(image))
        return prompts, patches

    def assemble(
        self, rows: Sequence[Mapping[str, list[int]]], patches: Sequence[torch.Tensor], shape: dict[str, Any], kind: Any
    ) -> BatchFeature:
        """Repeat each image's placeholder, and pad and cut the rows."""
        counts = [len(image.flatten(0, 1)) // MERGE_SIZE**2 for image in patches]
        left = iter(counts)
        repeats = [[next(left, 1) if x == self.image_token_id else 1 for x in row["input_ids"]] for row in rows]

        def column(name: str) -> Any:
            pairs = (zip(row[name], own, strict=True) for row, own in zip(rows, repeats, strict=True))
            return self.tokenizer([[x for x, count in pair for _ in range(count)] for pair in pairs], **shape)

        data = dict(column("input_ids"))
        if counts and sum(row.count(self.image_token_id) for row in data["input_ids"]) != sum(counts):
            raise ValueError("Truncation would cut into an image. Raise max_length, or lower in_patch_limit")
        if "assistant_masks" in rows[0]:
            data["assistant_masks"] = [[int(x == 1) for x in row] for row in column("assistant_masks")["input_ids"]]
        if patches:
            data["pixel_values"] = torch.cat([image.flatten(0, 1) for image in patches])
            data["grid_thws"] = torch.tensor([[1, *image.shape[:2]] for image in patches])
        return BatchFeature(data, tensor_type=kind)


def take(options: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}


def take_shape(options: dict[str, Any]) -> dict[str, Any]:
    for key in take(options, SETTINGS):
        raise ValueError(f"{key} is a setting of the processor: pass it to from_pretrained")
    options.pop("add_special_tokens", None)  # there are none to add
    return take(options, SHAPE_OPTIONS)


def flattened(images: Any) -> Iterator[Any]:
    if isinstance(images, list | tuple):
        yield from (image for inner in images for image in flattened(inner))
    elif images is not None:
        yield images


def source_in(part: Mapping[str, Any], spare: Iterator[Any]) -> Any:
    for key in (key for key in SOURCE_KEYS if part.get(key) is not None):
        source = part[key]
        if isinstance(source, Mapping):  # OpenAI's form, or that of the datasets library
            source = source.get("url") or source.get("bytes") or source.get("path")
        return f"data:;base64,{source}" if key == "base64" and not str(source).startswith("data:") else source
    if (source := next(spare, None)) is None:
        raise ValueError(f"An image part needs one of the keys {SOURCE_KEYS}, or an entry in images=")
    return source
