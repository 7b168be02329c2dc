"""Kimi-K3's processor, which turns chats or texts with images into the model's inputs.

An image appears in the prompt as `<|media_begin|>image WIDTHxHEIGHT<|media_content|>`, then one `<|media_pad|>` for
each row of features that the vision tower will give it, then `<|media_end|>`. The release writes a single pad and
expands it inside the model. Repeating it here lets masks, labels and caches keep one length.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from .chat.chat_format import IMAGE_PLACEHOLDER, image_parts
from .chat.image_settings import DEFAULT_SETTINGS, FIXED_SETTINGS, FIXED_STEPS, IMAGE_KEYWORDS, MERGE_SIZE, settings_in
from .chat.images import ImageProcessor, LazyImage
from .chat.messages import Conversations, Message, as_batch
from .chat.options import PADDING_OPTIONS
from .chat.settings_files import HUB_OPTIONS, find_settings, read_settings
from .internals.remote_modules import bind_to_package
from .internals.transformers import is_loaded_by_pipeline
from .publisher import PROCESSING, PROCESSOR_FILE, staged_beside_model
from .tokenization_kimi import TikTokenTokenizer

MEDIA_PAD = "<|media_pad|>"
IMAGE_PROMPT = "<|media_begin|>image {width}x{height}<|media_content|>" + MEDIA_PAD + "<|media_end|>"
IMAGE_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")  # A content part holds its image under one of them.

TOKENIZER_OPTIONS = ("padding_side", "truncation_side", "model_max_length", "split_special_tokens", "chat_template")
# These choose the code or configure a model. Programs often pass one set of keywords to a model and its processor.
LOADER_OPTIONS = frozenset(
    {"trust_remote_code", "code_revision", "name_or_path", "use_fast", "backend", "config", "dtype", "torch_dtype"}
    | {"device_map", "max_memory", "attn_implementation", "quantization_config", "low_cpu_mem_usage", "use_safetensors"}
)
TEXT_OPTIONS = ("split_special_tokens", "allow_special_tokens")
OPTION_GROUPS = ("processor_kwargs", "text_kwargs", "images_kwargs", "common_kwargs")  # Each holds more keywords.
# Libraries pass these with every chat. They concern only audio and video, which are refused where they occur.
AUDIO_VIDEO_OPTIONS = ("audio_kwargs", "videos_kwargs", "load_audio_from_video")

# One prompt's `input_ids`, and perhaps its `assistant_masks`, with no padding and a single pad token for each image.
EncodedPrompt = Mapping[str, list[int]]


class ProcessedImage(NamedTuple):
    """What one image adds to the model's inputs."""

    prompt: str  # This is `IMAGE_PROMPT` with the image's size before scaling.
    patches: Tensor  # [rows, columns, 3, patch_size, patch_size]

    @property
    def num_tokens(self) -> int:
        rows, columns = self.patches.shape[:2]
        return rows * columns // MERGE_SIZE**2


class KimiK3Processor(ProcessorMixin):
    """The tokenizer together with an image processor.

    Besides the tokenizer's outputs, a batch with images has `pixel_values`, `[patches, 3, patch_size, patch_size]`,
    and `grid_thws`, `[images, 3]`, which holds 1 and the numbers of rows and columns of each image's patches.
    """

    image_token = IMAGE_PLACEHOLDER
    model_input_names = ["input_ids", "attention_mask", "pixel_values", "grid_thws"]

    def __init__(self, tokenizer: TikTokenTokenizer, media_proc_cfg: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.image_processor = ImageProcessor(media_proc_cfg or {})
        self.image_token_id = tokenizer.convert_tokens_to_ids(MEDIA_PAD)

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The tokenizer's template, since it is the tokenizer that renders and saves one."""
        return self.tokenizer.chat_template

    @chat_template.setter
    def chat_template(self, template: str | dict[str, str] | None) -> None:
        self.tokenizer.chat_template = template

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> "KimiK3Processor":
        """Load a processor. Keywords such as `in_patch_limit` change an image setting."""
        hub_options = _pop_options(kwargs, [*HUB_OPTIONS, "proxies"])
        settings = read_image_settings(pretrained_model_name_or_path, hub_options)
        settings |= _pop_options(kwargs, [*DEFAULT_SETTINGS, *FIXED_SETTINGS])
        tokenizer_options = _pop_options(kwargs, TOKENIZER_OPTIONS)
        if not is_loaded_by_pipeline(kwargs):
            # The Auto classes add private keywords of their own.
            _refuse_keywords([key for key in kwargs if key not in LOADER_OPTIONS and not key.startswith("_")])

        tokenizer = TikTokenTokenizer.from_pretrained(pretrained_model_name_or_path, **hub_options, **tokenizer_options)
        # `generate` needs a batch to be padded on the left, so that is the default here.
        tokenizer.padding_side = tokenizer.init_kwargs.get("padding_side", "left")
        return cls(tokenizer, settings)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any
    ) -> list[str]:
        if push_to_hub:
            raise ValueError("Save first, then call processor.push_to_hub(repo_id)")
        folder = Path(save_directory)
        with staged_beside_model(folder, PROCESSING, lambda: self.tokenizer.obsolete_files(folder)) as scratch:
            tokenizer_files = self.tokenizer.save_pretrained(scratch)
            self.image_processor.save_pretrained(scratch)
        paths = [*map(Path, tokenizer_files), scratch / PROCESSOR_FILE]
        return [str(folder / path.relative_to(scratch)) for path in paths]

    def __call__(
        self,
        images: object = None,
        text: str | Sequence[str] | None = None,
        messages: Conversations | None = None,
        return_tensors: str | None = "pt",
        **kwargs: Any,
    ) -> BatchFeature:
        """Encode either `messages`, which get a generation prompt, or `text` with an `image_token` for each image.

        `images` is one source that `LazyImage` takes, or lists of them, which may be nested.
        """
        kwargs = _flatten_options(kwargs)
        return_tensors = kwargs.pop("return_tensors", return_tensors)
        if messages is not None and text is None:
            defaults: dict[str, Any] = {
                "add_generation_prompt": not kwargs.get("continue_final_message"),
                "tokenize": True,
                "return_dict": True,
            }
            return self.apply_chat_template(messages, images=images, return_tensors=return_tensors, **defaults | kwargs)
        if text is not None and messages is None:
            texts = [text] if isinstance(text, str) else list(text)
            return self._encode_texts(texts, list(_flatten_images(images)), return_tensors, kwargs)
        raise ValueError("Pass either messages=, or text= with its images=")

    def apply_chat_template(
        self,
        conversation: Conversations,
        chat_template: str | None = None,
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        return_tensors: str | None = None,
        images: object = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Do as the tokenizer's method does, and also read the images in the messages.

        An image part that holds no image takes the next of `images`.
        """
        kwargs["chat_template"] = chat_template
        kwargs = _flatten_options(kwargs | dict(processor_kwargs or {}))
        return_tensors = kwargs.pop("return_tensors", return_tensors)
        device = kwargs.pop("device", None)
        if not tokenize:
            return self.tokenizer.apply_chat_template(conversation, tokenize=False, **kwargs)

        padding_options = _pop_padding_options(kwargs)
        separate_sources = _flatten_images(images)
        prompts = []
        batch_images = []
        for messages in as_batch(conversation):
            own_images = [self._process_image(source) for source in _find_sources(messages, separate_sources)]
            image_prompts = [image.prompt for image in own_images]
            prompts.append(self.tokenizer.apply_chat_template(messages, image_prompts=image_prompts, **kwargs))
            batch_images += own_images
        if next(separate_sources, None) is not None:
            raise ValueError("There are more images than parts of the type 'image' that hold none")

        inputs = self._collate(prompts, batch_images, padding_options, return_tensors, device)
        return inputs if return_dict else inputs["input_ids"]

    def _encode_texts(
        self, texts: Sequence[str], sources: Sequence[object], return_tensors: str | None, kwargs: dict[str, Any]
    ) -> BatchFeature:
        """Encode plain texts, with the next image's prompt in place of each `image_token`."""
        padding_options = _pop_padding_options(kwargs)
        device = kwargs.pop("device", None)
        # Callers pass None or False for what they do not want, such as `videos`.
        _refuse_keywords([key for key, value in kwargs.items() if key not in TEXT_OPTIONS and value])
        text_options = _pop_options(kwargs, TEXT_OPTIONS)
        num_placeholders = sum(text.count(self.image_token) for text in texts)
        if num_placeholders != len(sources):
            raise ValueError(
                f"The text holds {self.image_token} {num_placeholders} times, for {len(sources)} images. "
                "To ask about an image, pass a chat with a part of the type 'image'"
            )
        if sources and any(MEDIA_PAD in text for text in texts):
            raise ValueError(f"The text holds {MEDIA_PAD}, which the processor writes itself. Use {self.image_token}")

        images = [self._process_image(source) for source in sources]
        remaining_images = iter(images)
        prompts = []
        for text in texts:
            first_piece, *pieces_after_images = text.split(self.image_token)
            token_ids = self.tokenizer.encode(first_piece, **text_options)
            for piece in pieces_after_images:
                # An image's prompt needs its control tokens, even if the tokenizer's default is to keep them as text.
                token_ids += self.tokenizer.encode(next(remaining_images).prompt, split_special_tokens=False)
                token_ids += self.tokenizer.encode(piece, **text_options)
            prompts.append({"input_ids": token_ids})
        return self._collate(prompts, images, padding_options, return_tensors, device)

    def _process_image(self, source: object) -> ProcessedImage:
        picture = source if isinstance(source, LazyImage) else LazyImage(source)
        image = picture.decode()
        prompt = IMAGE_PROMPT.format(width=image.width, height=image.height)
        return ProcessedImage(prompt, self.image_processor.to_patches(image))

    def _collate(
        self,
        prompts: Sequence[EncodedPrompt],
        images: Sequence[ProcessedImage],
        padding_options: Mapping[str, Any],
        return_tensors: str | None,
        device: str | torch.device | None,
    ) -> BatchFeature:
        """Repeat each image's pad token, pad and truncate the prompts to a batch, and add the images' patches."""
        image_lengths = [image.num_tokens for image in images]
        repeats = self._count_repeats(prompts, image_lengths)

        def expand_and_pad(column: str) -> Mapping[str, list[list[int]]]:
            rows = [_repeat_each(prompt[column], counts) for prompt, counts in zip(prompts, repeats, strict=True)]
            return self.tokenizer(rows, **padding_options)

        inputs: dict[str, Any] = dict(expand_and_pad("input_ids"))
        if images:
            num_kept_pads = sum(row.count(self.image_token_id) for row in inputs["input_ids"])
            if num_kept_pads != sum(image_lengths):
                raise ValueError("Truncation would cut into an image. Raise max_length, or lower in_patch_limit")
        if "assistant_masks" in prompts[0]:
            # The masks go through the tokenizer as if they were ids, so their padding has to be turned into zeros.
            padded_masks = expand_and_pad("assistant_masks")["input_ids"]
            inputs["assistant_masks"] = [[1 if value == 1 else 0 for value in row] for row in padded_masks]
        if images:
            inputs["pixel_values"] = torch.cat([image.patches.flatten(0, 1) for image in images])
            inputs["grid_thws"] = torch.tensor([[1, *image.patches.shape[:2]] for image in images])
        batch = BatchFeature(inputs, tensor_type=return_tensors)
        return batch if device is None else batch.to(device)

    def _count_repeats(self, prompts: Sequence[EncodedPrompt], image_lengths: Sequence[int]) -> list[list[int]]:
        """Return how many positions each token of each prompt takes: its image's length for a pad token, or else 1."""
        remaining_lengths = iter(image_lengths)
        repeats = []
        for prompt in prompts:
            counts = [1] * len(prompt["input_ids"])
            for position, token_id in enumerate(prompt["input_ids"]):
                if token_id == self.image_token_id:
                    counts[position] = next(remaining_lengths, 1)  # A text without images may spell a pad token.
            repeats.append(counts)
        return repeats


def _repeat_each(values: Sequence[int], counts: Sequence[int]) -> list[int]:
    return [value for value, count in zip(values, counts, strict=True) for _ in range(count)]


def read_image_settings(name_or_path: str | os.PathLike[str], hub_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a checkpoint's preprocessor_config.json. A text-only checkpoint may have no such file."""
    path = find_settings(name_or_path, PROCESSOR_FILE, hub_options)
    if path is None:
        return {}
    config = read_settings(path)
    try:
        return settings_in(config)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _refuse_keywords(names: Collection[str]) -> None:
    if names:
        raise ValueError(
            f"The processor does not take {', '.join(sorted(names))} here. "
            f"Its image settings go to from_pretrained, and are {', '.join(DEFAULT_SETTINGS)}"
        )


def _flatten_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's keywords together with those that it passes in groups, and refuse any that change an image."""
    options = dict(kwargs)
    for group in OPTION_GROUPS:
        options.update(options.pop(group, None) or {})
    _pop_options(options, AUDIO_VIDEO_OPTIONS)
    image_options = _pop_options(options, IMAGE_KEYWORDS - {"return_tensors", "device"})
    given = {key: value for key, value in image_options.items() if value is not None}
    _refuse_keywords([key for key, value in given.items() if not (key in FIXED_STEPS and value is True)])
    return options


def _pop_options(kwargs: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: kwargs.pop(key) for key in keys if key in kwargs}


def _pop_padding_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Take the options for padding and truncation out of a call's keywords, to apply once the images are expanded."""
    kwargs.pop("add_special_tokens", None)  # This tokenizer has none to add.
    return _pop_options(kwargs, PADDING_OPTIONS)


def _flatten_images(images: object) -> Iterator[object]:
    if isinstance(images, list | tuple):
        for item in images:
            yield from _flatten_images(item)
    elif images is not None:
        yield images


def _find_sources(messages: Sequence[Message], separate_sources: Iterator[object]) -> list[object]:
    """Return the source of each image in a conversation, in the order of the prompt.

    The separate sources are handed out in the order of the messages, which differs if tool results were sorted.
    """
    in_prompt_order = image_parts(messages)
    in_message_order = sorted(in_prompt_order, key=lambda image: image.position)
    sources = {image.position: _find_source(image.part, separate_sources) for image in in_message_order}
    return [sources[image.position] for image in in_prompt_order]


def _find_source(part: Mapping[str, Any], separate_sources: Iterator[object]) -> object:
    """Return the image that a content part holds, or else the next of those that were passed as `images=`."""
    _refuse_keywords([key for key, value in part.items() if key in IMAGE_KEYWORDS and value is not None])
    for key in IMAGE_SOURCE_KEYS:
        source = part.get(key)
        if source is None:
            continue
        if isinstance(source, Mapping):  # This is OpenAI's form, or that of the datasets library.
            if source.get("detail") == "low":
                raise ValueError("An image cannot have detail='low'. Load the processor with a lower in_patch_limit")
            source = source.get("url") or source.get("bytes") or source.get("path")
        if key == "base64" and not str(source).startswith("data:"):
            return f"data:;base64,{source}"
        return source

    source = next(separate_sources, None)
    if source is None:
        raise ValueError(f"An image part needs one of the keys {IMAGE_SOURCE_KEYS}, or an entry in images=")
    return source


bind_to_package(__name__)
