"""Kimi-K3's tokenizer: tiktoken's BPE, 256 control tokens and the chat format, behind transformers' interface."""

import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tiktoken
from transformers import AddedToken, BatchEncoding, PreTrainedTokenizer
from transformers.utils import to_py_obj

from .chat.chat_format import END_OF_MESSAGE, Segment, image_parts, render_prompt
from .chat.decoded_text import TextWithIds
from .chat.messages import Conversations, Message, as_batch, is_batch
from .chat.options import Tool, read_chat_options
from .chat.reply_parser import ReplyParser
from .chat.splitting import SPLIT_PATTERN, compile_token_pattern, split_long_text
from .chat.vocabulary import (
    NUM_CONTROL_TOKENS,
    VOCAB_FILE,
    build_control_tokens,
    bytes_to_token_string,
    read_ranks,
    token_string_to_bytes,
    write_ranks,
)
from .publisher import TOKENIZATION, TOKENIZER_MAP, publish_beside_model, without_transformers_copy

# This is a text, its ids in a list, an array or a tensor, or a batch of either.
TextsOrIds = str | Iterable[Any]

_DEFAULT_SPECIAL_TOKENS = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
# The format is built in, but TRL looks for these Jinja tags before it asks for `assistant_masks`.
_STUB_TEMPLATE = "{% generation %}{% endgeneration %}{{ raise_exception('Use the tokenizer.apply_chat_template') }}"
# This takes the place of the assistant's ids, so that their mask is truncated and padded exactly as they are.
_GENERATED_FLAG = -1


class TikTokenTokenizer(PreTrainedTokenizer):
    """Ids 0 to N-1 are the ranks in `tiktoken.model`, the next 256 are control tokens, and a user's tokens follow.

    As in transformers, "added tokens" are all those that are matched by their spelling and not by BPE: the control
    tokens and the user's. No BOS or EOS is ever added to a text.
    """

    vocab_files_names = {"vocab_file": VOCAB_FILE}

    def __init__(self, vocab_file: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        path = Path(vocab_file or Path(kwargs.get("name_or_path", ""), VOCAB_FILE))
        self._ranks = read_ranks(path)
        self._token_bytes = list(self._ranks)
        self.model = tiktoken.Encoding("kimi-k3", pat_str=SPLIT_PATTERN, mergeable_ranks=self._ranks, special_tokens={})

        declared_tokens = kwargs.pop("added_tokens_decoder", None) or {}
        added_tokens = build_control_tokens(declared_tokens, len(self._ranks), path)
        self._control_tokens = {token_id: token.content for token_id, token in added_tokens.items()}
        # Some checkpoints declare tokens that have no embedding. Only those saved after `add_tokens` count.
        if kwargs.get("keep_added_tokens"):
            added_tokens |= declared_tokens
        kwargs.pop("additional_special_tokens", None)
        kwargs["extra_special_tokens"] = [token.content for token in added_tokens.values() if token.special]

        kwargs["response_template"] = {"parser": "kimi-k3"}  # Any true value makes the pipeline call `parse_response`.
        kwargs["chat_template"] = _STUB_TEMPLATE
        super().__init__(added_tokens_decoder=added_tokens, **(_DEFAULT_SPECIAL_TOKENS | kwargs))
        self._index_added_tokens()

    # The vocabulary

    def _add_tokens(self, new_tokens: list[str] | list[AddedToken], special_tokens: bool = False) -> int:
        if not new_tokens:  # The base class would build the whole vocabulary twice, at every load.
            return 0
        num_added = super()._add_tokens(new_tokens, special_tokens)
        self.init_kwargs["keep_added_tokens"] = True
        self._index_added_tokens()
        return num_added

    def _index_added_tokens(self) -> None:
        """Rebuild the table of every token's bytes, and the patterns that find added tokens in a text."""
        self._token_bytes = list(self._ranks)
        spellings = []
        user_words = []  # The user's tokens that are not special are matched even where control tokens stay text.
        for token_id, token in self.added_tokens_decoder.items():
            spellings.append(token.content)
            if token_id >= len(self._ranks):
                self._token_bytes.append(token.content.encode())
            if not token.special and token_id not in self._control_tokens:
                user_words.append(token.content)
        self._added_token_pattern = compile_token_pattern(spellings)
        self._user_word_pattern = compile_token_pattern(user_words) if user_words else None

    @property
    def vocab_size(self) -> int:
        """The number of tokens without the user's, which `len(tokenizer)` includes."""
        return len(self._ranks) + NUM_CONTROL_TOKENS

    def __len__(self) -> int:
        return len(self._token_bytes)

    @property
    def reply_end_ids(self) -> list[int]:
        """The ids at which generation should stop. A turn ends with `<|end_of_msg|>`, not with `eos_token`."""
        return self.convert_tokens_to_ids([END_OF_MESSAGE, self.eos_token])

    # llama.cpp's converter reads these two properties, and `model`, by the released tokenizer's names.
    @property
    def special_tokens(self) -> dict[str, int]:
        return self.get_added_vocab()

    @property
    def eos_id(self) -> int:
        return self.eos_token_id

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which need not be whole UTF-8 characters."""
        self._check_token_ids([token_id])
        return self._token_bytes[token_id]

    def _check_token_ids(self, token_ids: Sequence[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < len(self):
                raise ValueError(f"id {token_id} is outside the vocabulary of {len(self)} tokens")

    def get_vocab(self) -> dict[str, int]:
        ordinary_tokens = {bytes_to_token_string(token): rank for token, rank in self._ranks.items()}
        return ordinary_tokens | self.added_tokens_encoder

    def _convert_id_to_token(self, index: int) -> str:
        return bytes_to_token_string(self.token_bytes(index))

    def _convert_token_to_id(self, token: str) -> int:
        try:
            return self._ranks[token_string_to_bytes(token)]
        except KeyError:
            return self.unk_token_id

    # Encoding and decoding

    def tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return self.convert_ids_to_tokens(self._text_to_ids(text, self._allows_controls(kwargs)))

    def _allows_controls(self, kwargs: Mapping[str, Any]) -> bool:
        """Tell whether a call turns control spellings into ids. The release's keyword and transformers' both count."""
        split_special_tokens = kwargs.get("split_special_tokens", self.split_special_tokens)
        return kwargs.get("allow_special_tokens", True) and not split_special_tokens

    def _text_to_ids(self, text: str, allows_controls: bool) -> list[int]:
        pattern = self._added_token_pattern if allows_controls else self._user_word_pattern
        token_ids: list[int] = []
        for piece in split_long_text(text):
            parts = [piece] if pattern is None else pattern.split(piece)
            for position, part in enumerate(parts):
                if position % 2 == 0:
                    token_ids += self.model.encode_ordinary(part)
                else:  # `split` puts the pattern's matches at the odd positions.
                    token_ids.append(self._added_tokens_encoder[part])
        return token_ids

    def _encode_plus(self, text: TextsOrIds, text_pair: TextsOrIds | None = None, **kwargs: Any) -> BatchEncoding:
        """Encode strings straight to ids, without the base class's detour through token strings.

        Any other input goes to the base class, which calls back here for each row of a batch.
        """
        if kwargs.get("return_offsets_mapping"):
            raise NotImplementedError("this tokenizer does not track character offsets")
        if not isinstance(text, str) or not isinstance(text_pair, str | None):
            return super()._encode_plus(text, text_pair, **kwargs)
        allows_controls = self._allows_controls(kwargs)
        return self.prepare_for_model(
            self._text_to_ids(text, allows_controls),
            None if text_pair is None else self._text_to_ids(text_pair, allows_controls),
            padding=kwargs.pop("padding_strategy"),
            truncation=kwargs.pop("truncation_strategy"),
            prepend_batch_axis=True,
            **kwargs,
        )

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def _decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False, **kwargs: Any) -> str:
        """Join the tokens' bytes and read them as UTF-8. The options that add or remove spaces have no effect."""
        token_ids = [token_ids] if isinstance(token_ids, int) else list(token_ids)
        if skip_special_tokens:
            special_ids = self._find_special_ids()
            token_ids = [token_id for token_id in token_ids if token_id not in special_ids]
        self._check_token_ids(token_ids)
        tokens = [self._token_bytes[token_id] for token_id in token_ids]
        text = b"".join(tokens).decode(errors="replace")
        if self._quotes_added_token(text, token_ids):
            return TextWithIds.create(text, token_ids, [len(token) for token in tokens])
        return text

    def _find_special_ids(self) -> set[int]:
        flagged_ids = {token_id for token_id, token in self._added_tokens_decoder.items() if token.special}
        return flagged_ids.union(self.all_special_ids)

    def _quotes_added_token(self, text: str, token_ids: Sequence[int]) -> bool:
        """Tell whether decoded text spells more added tokens than its ids hold."""
        num_spelled = len(self._added_token_pattern.findall(text))
        if num_spelled == 0:
            return False
        real_ids = [token_id for token_id in token_ids if token_id in self._added_tokens_decoder]
        return num_spelled > len(real_ids)

    # Saving

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> tuple[str, ...]:
        if not kwargs.get("filename_prefix"):
            for name in ("tokenizer_config.json", VOCAB_FILE):
                path = Path(save_directory, name)
                if path.is_symlink():  # Writing through it would change the checkpoint that it points into.
                    path.unlink()
        with without_transformers_copy(self):
            return super().save_pretrained(save_directory, *args, **kwargs)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{VOCAB_FILE}" if filename_prefix else VOCAB_FILE)
        write_ranks(path, self._ranks)
        return (str(path),)

    def save_chat_templates(
        self, save_directory: str | os.PathLike[str], tokenizer_config: dict[str, Any], *args: Any, **kwargs: Any
    ) -> tuple[dict[str, Any], list[str]]:
        """Publish the code, which holds the chat format, and return the config to save and no template files.

        The stub template is not saved, since other programs would try to render it.
        """
        publish_beside_model(Path(save_directory), TOKENIZATION)
        config = {key: value for key, value in tokenizer_config.items() if key != "chat_template"}
        if not isinstance(config.get("auto_map"), dict):
            config["auto_map"] = {}
        config["auto_map"] = config["auto_map"] | TOKENIZER_MAP
        return config, []

    # Chats

    def apply_chat_template(
        self,
        conversation: Conversations,
        tools: Sequence[Tool] | None = None,
        documents: Sequence[Mapping[str, str]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tokenize: bool = True,
        *,
        sanitize_control_tokens: bool | None = None,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = True,
        return_assistant_tokens_mask: bool = False,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Turn a conversation or a batch into prompts, with transformers' defaults and shapes but without Jinja.

        `kwargs` are the fields of `ChatOptions`. What messages spell always stays text, whatever
        `sanitize_control_tokens` says.
        """
        template = chat_template or self.chat_template
        if documents or (template and template != _STUB_TEMPLATE):
            raise ValueError("Kimi-K3's chat format is built in, and takes neither documents nor a chat_template")
        if return_assistant_tokens_mask and not (tokenize and return_dict):
            raise ValueError("return_assistant_tokens_mask needs tokenize=True and return_dict=True")
        kwargs |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        options = read_chat_options(tools, kwargs)
        is_batched = is_batch(conversation)
        if is_batched and options.image_prompts is not None:
            raise ValueError("image_prompts belong to one conversation, and cannot be passed with a batch")

        conversations = as_batch(conversation)
        prompts = [render_prompt(messages, options) for messages in conversations]
        if not tokenize:
            texts = ["".join(segment.text for segment in prompt) for prompt in prompts]
            return texts if is_batched else texts[0]
        if options.image_prompts is None and any(_holds_images(messages) for messages in conversations):
            warnings.warn(
                "The tokenizer cannot show images. Use the processor, or the image-text-to-text pipeline", stacklevel=2
            )

        padding_options = {"padding": padding, "truncation": truncation, "max_length": max_length}
        padding_options.update(tokenizer_kwargs or {})
        columns = self._encode_prompts(prompts, padding_options, return_assistant_tokens_mask)
        if not is_batched and return_tensors is None:
            columns = {name: rows[0] for name, rows in columns.items()}
        encoding = BatchEncoding(columns, tensor_type=return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    def _encode_prompts(
        self, prompts: Sequence[list[Segment]], padding_options: Mapping[str, Any], with_assistant_masks: bool
    ) -> dict[str, Any]:
        """Encode, pad and truncate the prompts. Return columns such as `input_ids`, with a row for each prompt."""
        if not all(prompts):
            raise ValueError("the conversation is empty")
        text_to_ids = functools.cache(self._text_to_ids)  # Most segments are the same few tags.

        def encode(prompt: list[Segment], flag_generated: bool) -> list[int]:
            row: list[int] = []
            for segment in prompt:
                token_ids = text_to_ids(segment.text, segment.allows_controls)
                if flag_generated and segment.is_generated:
                    row += [_GENERATED_FLAG] * len(token_ids)
                else:
                    row += token_ids
            return row

        columns = dict(self([encode(prompt, flag_generated=False) for prompt in prompts], **padding_options))
        if with_assistant_masks:
            flagged = self([encode(prompt, flag_generated=True) for prompt in prompts], **padding_options)
            columns["assistant_masks"] = [
                [1 if token_id == _GENERATED_FLAG else 0 for token_id in row] for row in flagged["input_ids"]
            ]
        return columns

    # Replies

    def reply_parser(self, prefix: TextsOrIds) -> ReplyParser:
        """Return a streaming parser for the reply to the prompt `prefix`, which says what element it starts in."""
        prefixes, _ = self._to_id_rows(prefix)
        if len(prefixes) != 1:
            raise ValueError(f"a parser reads one reply, but prefix holds {len(prefixes)} prompts")
        return ReplyParser(self._token_bytes, self._control_tokens, prefixes[0])

    def get_response_parser(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Kimi-K3's replies are parsed from ids, not by a template: use reply_parser(prefix)")

    def parse_response(
        self, response: TextsOrIds, schema: object = None, *, prefix: TextsOrIds | None = None, tools: object = None
    ) -> Any:
        """Return the assistant's message in a reply, or a list of messages for a batch. Ids are safer than text.

        `prefix` is the prompt of each reply, or one prompt for all. `tools` is not needed, because a reply states the
        type of each argument.
        """
        if schema is not None:
            raise ValueError("Kimi-K3's reply format is built in, and takes no schema")
        replies, is_batched = self._to_id_rows(response)
        prefixes, _ = self._to_id_rows(prefix)
        if len(prefixes) == 1:
            prefixes = prefixes * len(replies)
        if len(prefixes) != len(replies):
            raise ValueError(f"there are {len(replies)} replies but {len(prefixes)} prefixes")

        messages = []
        for prefix_ids, reply_ids in zip(prefixes, replies, strict=True):
            parser = ReplyParser(self._token_bytes, self._control_tokens, prefix_ids)
            parser.feed(reply_ids)
            parser.finish()
            messages.append(parser.message)
        return messages if is_batched else messages[0]

    def _to_id_rows(self, texts_or_ids: TextsOrIds | None) -> tuple[list[list[int]], bool]:
        """Return a list of ids for each row of the input, and whether the input was a batch."""
        if texts_or_ids is None or isinstance(texts_or_ids, Mapping):
            raise ValueError("parsing needs the ids or text of the reply, and those of its prompt as prefix=")
        value = texts_or_ids if isinstance(texts_or_ids, str) else to_py_obj(texts_or_ids)
        is_batched = isinstance(value, list) and len(value) > 0 and isinstance(value[0], str | list)
        rows: Iterable[Any] = value if is_batched else [value]
        return [self._recover_ids(row) if isinstance(row, str) else row for row in rows], is_batched

    def _recover_ids(self, text: str) -> list[int]:
        """Return ids for decoded text that have the same control tokens as the ids that it was decoded from."""
        if isinstance(text, TextWithIds):
            return text.token_ids
        token_ids = []
        # Splitting at the added tokens comes first, because the cuts in long runs could fall inside one of them.
        for part in self._added_token_pattern.split(text):
            token_ids += self._text_to_ids(part, allows_controls=True)
        return token_ids


def _holds_images(messages: Sequence[Message]) -> bool:
    """Tell whether any image part has more than its `type`, and so brings an image that the tokenizer would drop."""
    return any(len(image.part) > 1 for image in image_parts(messages))
