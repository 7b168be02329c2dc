"""Kimi-K3's tokenizer: tiktoken's BPE, 256 control tokens and the chat format, behind transformers' interface."""

import functools
import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tiktoken
from tokenizers import Tokenizer
from transformers import AddedToken, BatchEncoding
from transformers.utils import to_py_obj

from .chat.backend import build_backend
from .chat.chat_format import END_OF_MESSAGE, Segment, image_parts, render_prompt
from .chat.decoded_text import TextWithIds
from .chat.encodings import LazyEncodings, read_text_rows
from .chat.format_detection import K3_MARKERS, STUB_TEMPLATE, adopt_templates, writes_k3_markers
from .chat.jinja_format import JinjaFormat
from .chat.messages import Conversations, Message, as_batch, is_batch
from .chat.options import PADDING_OPTIONS, Tool, read_chat_options, tool_schemas
from .chat.readable_text import REASONING_END, ReadableText
from .chat.reply_parser import PlainReplyParser, ReplyParser
from .chat.splitting import SPLIT_PATTERN, compile_token_pattern
from .chat.templates import TEMPLATE_FILE
from .chat.text_encoder import TextEncoder
from .chat.tokenizer_files import TOKENIZER_CONFIG_FILE, find_stale_templates, read_tokenizer_files
from .chat.vocabulary import (
    NUM_CONTROL_TOKENS,
    VOCAB_FILE,
    build_control_tokens,
    bytes_to_token_string,
    read_ranks,
    token_string_to_bytes,
    write_ranks,
)
from .files.staging import staged_file
from .internals.remote_modules import bind_to_package
from .internals.tokenizers import TokenizerWithBackend
from .publisher import (
    TOKENIZATION,
    TOKENIZER_MAP,
    publish_beside_model,
    staged_beside_model,
    upload_folder_for,
    without_transformers_copy,
)

# This is a text, its ids in a list, an array or a tensor, or a batch of either.
TextsOrIds = str | Iterable[Any]

_DEFAULT_SPECIAL_TOKENS = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
# This takes the place of the assistant's ids, so that their mask is truncated and padded exactly as they are.
_GENERATED_FLAG = -1


class TikTokenTokenizer(TokenizerWithBackend):
    """Ids 0 to N-1 are the ranks in `tiktoken.model`, the next 256 are control tokens, and a user's tokens follow.

    As in transformers, "added tokens" are all those that are matched by their spelling and not by BPE: the control
    tokens and the user's. No BOS or EOS is ever added to a text.
    """

    vocab_files_names = {"vocab_file": VOCAB_FILE}
    chat_template: str | dict[str, str] | None

    def __init__(self, vocab_file: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        path = Path(vocab_file or Path(kwargs.get("name_or_path", ""), VOCAB_FILE))
        self._ranks = read_ranks(path)
        self._token_bytes = list(self._ranks)
        self.model = tiktoken.Encoding("kimi-k3", pat_str=SPLIT_PATTERN, mergeable_ranks=self._ranks, special_tokens={})

        declared_tokens = kwargs.pop("added_tokens_decoder", None) or {}
        added_tokens = build_control_tokens(declared_tokens, len(self._ranks), path)
        self._control_tokens = {token_id: token.content for token_id, token in added_tokens.items()}
        # Some checkpoints declare tokens that have no embedding. Those count only if `add_tokens` added them.
        num_embeddings = kwargs.pop("num_embeddings", None) or 0
        declared_ids = sorted(declared_tokens.keys() - added_tokens.keys())
        if declared_ids and declared_ids == list(range(self.vocab_size, num_embeddings))[: len(declared_ids)]:
            kwargs["keep_added_tokens"] = True
        if kwargs.get("keep_added_tokens"):
            added_tokens |= declared_tokens
        kwargs.pop("additional_special_tokens", None)
        kwargs["extra_special_tokens"] = [token.content for token in added_tokens.values() if token.special]

        # Any value but None makes the pipeline call `parse_response`. A true one would leave padding in its texts.
        kwargs["response_template"] = {}
        super().__init__(added_tokens_decoder=added_tokens, **(_DEFAULT_SPECIAL_TOKENS | kwargs))
        self._index_added_tokens()
        if not self.chat_template and self._has_k3_markers():
            self.chat_template = STUB_TEMPLATE

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Self:
        """Run transformers' method, once each of the checkpoint's settings files is known to be readable."""
        keywords = read_tokenizer_files(pretrained_model_name_or_path, kwargs)
        tokenizer = super().from_pretrained(pretrained_model_name_or_path, *args, **(keywords | kwargs))
        # The caller's own template is used as it is, even if it looks like the built-in format.
        tokenizer.chat_template = kwargs.get("chat_template") or adopt_templates(tokenizer.chat_template)
        # The constructor cannot tell the caller's tokens from a checkpoint's, which may have no embedding.
        new_tokens = kwargs.get("extra_special_tokens") or kwargs.get("additional_special_tokens")
        if isinstance(new_tokens, list | tuple):
            tokenizer.add_special_tokens({"extra_special_tokens": new_tokens}, replace_extra_special_tokens=False)
        return tokenizer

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
        self._user_words = []  # The user's tokens that are not special are matched even where control tokens stay text.
        for token_id, token in self.added_tokens_decoder.items():
            spellings.append(token.content)
            if token_id >= len(self._ranks):
                self._token_bytes.append(token.content.encode())
            if not token.special and token_id not in self._control_tokens:
                self._user_words.append(token.content)
        self._added_token_pattern = compile_token_pattern(spellings)
        user_word_pattern = compile_token_pattern(self._user_words) if self._user_words else None
        self._control_encoder = TextEncoder(self.model, self._added_tokens_encoder, self._added_token_pattern)
        self._plain_encoder = TextEncoder(self.model, self._added_tokens_encoder, user_word_pattern)
        self._backend: Tokenizer | None = None

    @property
    def backend_tokenizer(self) -> Tokenizer:
        """The same vocabulary as a Rust tokenizer, for other libraries. It is built when it is first asked for."""
        if self._backend is None:
            self._backend = build_backend(self._ranks, self._added_tokens_encoder, self._find_special_ids())
        self._backend.encode_special_tokens = self.split_special_tokens
        return self._backend

    def __getstate__(self) -> dict[str, Any]:
        """Leave the backend out of copies, and out of the hash by which datasets finds its cached results."""
        return self.__dict__ | {"_backend": None}

    @property
    def vocab_size(self) -> int:
        """The number of tokens without the user's, which `len(tokenizer)` includes."""
        return len(self._ranks) + NUM_CONTROL_TOKENS

    def __len__(self) -> int:
        return len(self._token_bytes)

    @property
    def reply_end_ids(self) -> list[int]:
        """The ids at which generation should stop: the end of a turn, such as `<|end_of_msg|>`, and `eos_token`."""
        jinja_format = self._find_jinja_format()
        closing_tokens = [END_OF_MESSAGE] if jinja_format is None else jinja_format.closing_tokens()
        closing_ids = [
            self._added_tokens_encoder[token] for token in closing_tokens if token in self._added_tokens_encoder
        ]
        special_ids = self._find_special_ids()
        # Markup such as `<|close|>`, which is not special, may come before the token that ends the turn.
        special_closing_ids = [token_id for token_id in closing_ids if token_id in special_ids]
        turn_end_ids = special_closing_ids[:1] or closing_ids[-1:]
        return [*turn_end_ids, self.eos_token_id]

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

    def _text_encoder(self, allows_controls: bool) -> TextEncoder:
        return self._control_encoder if allows_controls else self._plain_encoder

    def _text_to_ids(self, text: str, allows_controls: bool) -> list[int]:
        return self._text_encoder(allows_controls).encode(text)

    def _encode_plus(self, text: TextsOrIds, text_pair: TextsOrIds | None = None, **kwargs: Any) -> BatchEncoding:
        """Encode texts as a fast tokenizer does, but work out their offsets and words only if they are asked for."""
        texts = read_text_rows(text, text_pair, kwargs.get("is_split_into_words", False))
        if texts is None:
            if kwargs.get("return_offsets_mapping") and text:
                raise ValueError("offsets need a text, a pair of texts or a batch of either, and not ids")
            return self._encode_columns(text, text_pair, **kwargs)
        encodings = LazyEncodings(texts, self._text_encoder(self._allows_controls(kwargs)), self, kwargs)
        if kwargs.get("return_offsets_mapping") or kwargs.get("return_overflowing_tokens"):
            return encodings.to_batch()
        return encodings.attach_to(self._encode_columns(text, text_pair, **kwargs))

    def _encode_columns(self, text: TextsOrIds, text_pair: TextsOrIds | None, **kwargs: Any) -> BatchEncoding:
        """Encode strings straight to ids, without the base class's detour through token strings.

        Any other input goes to the base class, which calls `_encode_plus` for each row of a batch.
        """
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
        """Join the tokens' bytes and read them as UTF-8. The options that add or remove spaces have no effect.

        Skipping special tokens also turns the chat format's markup into what `ReadableText` describes.
        """
        token_ids = [token_ids] if isinstance(token_ids, int) else list(token_ids)
        self._check_token_ids(token_ids)
        if skip_special_tokens:
            readable = ReadableText(token_ids, self._token_bytes, self._control_tokens, self._find_special_ids())
            pieces = readable.pieces
            has_lost_markup = readable.has_markup
        else:
            pieces = [self._token_bytes[token_id] for token_id in token_ids]
            has_lost_markup = False
        text = b"".join(pieces).decode(errors="replace")
        is_ambiguous = has_lost_markup or REASONING_END in text
        if is_ambiguous or self._quotes_added_token(text, itertools.compress(token_ids, pieces)):
            return TextWithIds.create(text, token_ids, [len(piece) for piece in pieces])
        return text

    def _find_special_ids(self) -> set[int]:
        flagged_ids = {token_id for token_id, token in self._added_tokens_decoder.items() if token.special}
        return flagged_ids.union(self.all_special_ids)

    def _quotes_added_token(self, text: str, token_ids: Iterable[int]) -> bool:
        """Tell whether decoded text spells more added tokens than its ids hold."""
        num_spelled = len(self._added_token_pattern.findall(text))
        if num_spelled == 0:
            return False
        real_ids = [token_id for token_id in token_ids if token_id in self._added_tokens_decoder]
        return num_spelled > len(real_ids)

    # Saving

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        legacy_format: bool | None = None,
        filename_prefix: str | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> tuple[str, ...]:
        """Write the tokenizer and its code. They replace the folder's older files in one step."""
        folder = Path(save_directory)
        save = functools.partial(super().save_pretrained, legacy_format=legacy_format, filename_prefix=filename_prefix)
        obsolete = tuple if filename_prefix else functools.partial(self.obsolete_files, folder)
        with without_transformers_copy(self):
            with staged_beside_model(folder, TOKENIZATION, obsolete) as scratch:
                paths = save(scratch, **kwargs)
            if push_to_hub:
                with upload_folder_for(folder) as upload_folder:
                    save(upload_folder, push_to_hub=True, **kwargs)
        return tuple(str(folder / Path(path).relative_to(scratch)) for path in paths)

    def obsolete_files(self, folder: Path) -> list[str]:
        """Name the files of an earlier tokenizer that saving this one into the folder must remove."""
        return find_stale_templates(folder, keeps_k3_format=self.chat_template in (None, STUB_TEMPLATE))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{VOCAB_FILE}" if filename_prefix else VOCAB_FILE)
        with staged_file(path) as scratch_path:
            write_ranks(scratch_path, self._ranks)
        return (str(path),)

    def save_chat_templates(
        self, save_directory: str | os.PathLike[str], tokenizer_config: dict[str, Any], *args: Any, **kwargs: Any
    ) -> tuple[dict[str, Any], list[str]]:
        """Publish the code, which holds the chat format, and return the config to save and the template files.

        A checkpoint's own template is saved. The stub is not, since other programs would try to render it.
        """
        publish_beside_model(Path(save_directory), TOKENIZATION)
        config = {key: value for key, value in tokenizer_config.items() if key != "chat_template"}
        if not isinstance(config.get("auto_map"), dict):
            config["auto_map"] = {}
        config["auto_map"] = config["auto_map"] | TOKENIZER_MAP
        if self.chat_template == STUB_TEMPLATE:
            return config, []
        return super().save_chat_templates(save_directory, config, *args, **kwargs)

    # Chats

    def _has_k3_markers(self) -> bool:
        return all(marker in self._added_tokens_encoder for marker in K3_MARKERS)

    def _find_jinja_format(
        self, chat_template: str | None = None, tools: Sequence[Tool] | None = None
    ) -> JinjaFormat | None:
        """Return the format of the template that applies, or None if there is none besides the built-in format."""
        if not (chat_template or self.chat_template):
            return None
        template = self.get_chat_template(chat_template, tools or None)
        if template == STUB_TEMPLATE:
            return None
        return JinjaFormat(template, self._added_tokens_encoder, self._user_words, self.special_tokens_map)

    @property
    def has_k3_replies(self) -> bool:
        """Whether replies have K3's markup, by which reasoning and tool calls are told from the content."""
        if not self._has_k3_markers():
            return False
        return not self.chat_template or writes_k3_markers(self.get_chat_template())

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
        """Turn a conversation or a batch into prompts, with transformers' defaults and shapes.

        `kwargs` are the fields of `ChatOptions`, or the variables of a checkpoint's own template. What messages spell
        always stays text, whatever `sanitize_control_tokens` says.
        """
        if return_assistant_tokens_mask and not (tokenize and return_dict):
            raise ValueError("return_assistant_tokens_mask needs tokenize=True and return_dict=True")
        is_batched = is_batch(conversation)
        if is_batched and kwargs.get("image_prompts") is not None:
            raise ValueError("image_prompts belong to one conversation, and cannot be passed with a batch")
        kwargs.pop("add_special_tokens", None)  # This tokenizer has none to add.
        kwargs |= kwargs.pop("processor_kwargs", None) or {}  # TRL passes these to a tokenizer too.
        padding_options = {"padding": padding, "truncation": truncation, "max_length": max_length}
        padding_options |= {key: kwargs.pop(key) for key in PADDING_OPTIONS if key in kwargs}
        padding_options |= tokenizer_kwargs or {}
        kwargs |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        kwargs |= {"tools": tool_schemas(tools), "documents": documents or None}

        conversations = as_batch(conversation)
        jinja_format = self._find_jinja_format(chat_template, tools)
        if jinja_format is None:
            prompts = self._render_built_in(conversations, kwargs)
        else:
            prompts = [
                jinja_format.render_prompt(messages, kwargs, return_assistant_tokens_mask) for messages in conversations
            ]
        if not tokenize:
            texts = ["".join(segment.text for segment in prompt) for prompt in prompts]
            return texts if is_batched else texts[0]
        if kwargs.get("image_prompts") is None and any(_holds_images(messages) for messages in conversations):
            raise ValueError("The tokenizer cannot show images. Use the processor, or the image-text-to-text pipeline")

        columns = self._encode_prompts(prompts, padding_options, return_assistant_tokens_mask)
        if not is_batched and return_tensors is None:
            columns = {name: rows[0] for name, rows in columns.items()}
        encoding = BatchEncoding(columns, tensor_type=return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    def _render_built_in(
        self, conversations: Sequence[Sequence[Message]], keywords: Mapping[str, Any]
    ) -> list[list[Segment]]:
        if not self._has_k3_markers():
            raise ValueError(
                f"this checkpoint cannot chat: its vocabulary lacks Kimi-K3's markers, such as {END_OF_MESSAGE}, "
                f"and it has no template. Put the model's {TEMPLATE_FILE} beside its {TOKENIZER_CONFIG_FILE}"
            )
        options = read_chat_options(keywords)
        return [render_prompt(messages, options) for messages in conversations]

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
                elif flag_generated and segment.generated_spans:
                    tokens = self._text_encoder(segment.allows_controls).locate(segment.text)
                    spans = segment.generated_spans
                    row += [_GENERATED_FLAG if token.overlaps(spans) else token.token_id for token in tokens]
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

    def reply_parser(self, prefix: TextsOrIds, end_ids: Collection[int] | None = None) -> ReplyParser:
        """Return a streaming parser for the reply to the prompt `prefix`, which says what element it starts in.

        The reply ends at any of `end_ids`, which default to `reply_end_ids`.
        """
        prefixes, _ = self._to_id_rows(prefix)
        if len(prefixes) != 1:
            raise ValueError(f"a parser reads one reply, but prefix holds {len(prefixes)} prompts")
        end_ids = self.reply_end_ids if end_ids is None else end_ids
        if self.has_k3_replies:
            return ReplyParser(self._token_bytes, self._control_tokens, prefixes[0], end_ids)
        return PlainReplyParser(self._token_bytes, {*end_ids, self.pad_token_id})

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
        if tools and not self.has_k3_replies:
            raise ValueError("tool calls can be parsed only in Kimi-K3's chat format, and this checkpoint has another")
        replies, is_batched = self._to_id_rows(response)
        texts = list(response) if is_batched else [response]
        prefixes, _ = self._to_id_rows(prefix)
        if len(prefixes) == 1:
            prefixes = prefixes * len(replies)
        if len(prefixes) != len(replies):
            raise ValueError(f"there are {len(replies)} replies but {len(prefixes)} prefixes")

        messages = []
        for prefix_ids, reply_ids, text in zip(prefixes, replies, texts, strict=True):
            parser = self.reply_parser(prefix_ids)
            parser.feed(reply_ids)
            parser.finish()
            if self._has_lost_markup(text) and REASONING_END in parser.message.get("reasoning_content", ""):
                raise ValueError(
                    f"the reply has {REASONING_END} in place of its markup, as text for reading does. "
                    "Pass its ids, or decode it without skip_special_tokens"
                )
            messages.append(parser.message)
        return messages if is_batched else messages[0]

    def _has_lost_markup(self, reply: object) -> bool:
        """Tell whether a reply looks like text for reading that no longer remembers its ids."""
        if not isinstance(reply, str) or isinstance(reply, TextWithIds):
            return False
        return REASONING_END in reply and not any(marker in reply for marker in K3_MARKERS)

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


bind_to_package(__name__)
