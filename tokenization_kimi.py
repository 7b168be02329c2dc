"""Kimi-K3's tokenizer: tiktoken's BPE, 256 control tokens and the chat format, behind transformers' interface."""

import base64
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import tiktoken
from transformers import AddedToken, BatchEncoding, PreTrainedTokenizer
from transformers.utils import get_json_schema, to_py_obj

from .chat.chat_format import (
    CLOSE,
    END_OF_MESSAGE,
    OPEN,
    SEP,
    ChatOptions,
    Segment,
    as_chats,
    chat_segments,
    image_parts,
)
from .chat.reply_parser import ReplyParser
from .remote_code import TOKENIZATION, TOKENIZER_MAP, publish, without_transformers_copy

VOCAB_FILE = "tiktoken.model"
CONTROL_COUNT = 256
# By offset from the last rank; a tokenizer_config.json that names control tokens takes precedence.
CONTROL_NAMES = {
    **dict(enumerate(["[BOS]", "[EOS]", END_OF_MESSAGE, OPEN, CLOSE, SEP, "[start_header_id]", "[end_header_id]"])),
    **dict(enumerate(["<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"], start=18)),
    **{9: "[EOT]", 65: "<osagent_mode>", 254: "[UNK]", 255: "[PAD]"},
}

_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
SPLIT_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# tiktoken overflows its stack on long runs. These limits are the release's, and they decide the ids.
_MAX_PIECE, _MAX_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")
_ONE_RUN = re.compile(r"\s+|\S+")

# Token strings use GPT-2's alphabet: visible Latin-1 bytes stand for themselves, the others for U+0100 onwards.
_INVISIBLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_LETTER_OF_BYTE = [chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]
_BYTE_OF_LETTER = {letter: byte for byte, letter in enumerate(_LETTER_OF_BYTE)}

_OPTION_ALIASES = {"enable_thinking": "thinking", "reasoning_effort": "thinking_effort"}
# The format is built in, but TRL looks for these markers before it asks for `assistant_masks`.
_CHAT_TEMPLATE = "{% generation %}{% endgeneration %}{{ raise_exception('Use the tokenizer.apply_chat_template') }}"
_GENERATED = -1  # Stands in for the assistant's ids, so that its mask is cut and padded exactly as they are.


class _QuotingText(str):
    """Decoded text that spells a control token in ordinary tokens, and so needs its ids to be parsed.

    Pipelines decode a reply, and cut the prompt off its front, before they call `parse_response`.
    """

    ids: list[int]
    sizes: list[int]  # in bytes

    def __getitem__(self, key: Any) -> str:
        text = super().__getitem__(key)
        if isinstance(key, slice) and key.stop is None and key.step is None:
            cut, starts = len(self.encode()) - len(text.encode()), [0, *accumulate(self.sizes)]
            if cut in starts:
                text, first = _QuotingText(text), starts.index(cut)
                text.ids, text.sizes = self.ids[first:], self.sizes[first:]
        return text


class TikTokenTokenizer(PreTrainedTokenizer):
    """Ids 0..N-1 are the ranks in `tiktoken.model`, and the next 256 are control tokens."""

    vocab_files_names = {"vocab_file": VOCAB_FILE}

    def __init__(self, vocab_file: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        ranks = _read_ranks(Path(vocab_file or Path(kwargs.get("name_or_path", ""), VOCAB_FILE)))
        declared = kwargs.pop("added_tokens_decoder", None) or {}
        added = _control_tokens(declared, len(ranks), vocab_file)
        self._controls = {index: token.content for index, token in added.items()}
        # Some checkpoints declare tokens that have no embedding. Only those saved after add_tokens() count.
        if kwargs.get("keep_added_tokens"):
            added |= declared
        self._ranks, self._token_bytes = ranks, list(ranks)
        self.model = tiktoken.Encoding("kimi-k3", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})
        named = {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")}
        kwargs.pop("additional_special_tokens", None)
        kwargs["extra_special_tokens"] = [t.content for t in added.values() if t.special]
        kwargs["response_template"] = {"parser": "kimi-k3"}  # Any true value makes the pipeline call parse_response.
        kwargs["chat_template"] = _CHAT_TEMPLATE
        super().__init__(added_tokens_decoder=added, **(named | kwargs))
        self._index_added_tokens()

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        if not new_tokens:  # The base class would build the whole vocabulary twice, at every load.
            return 0
        count = super()._add_tokens(new_tokens, special_tokens)
        self.init_kwargs["keep_added_tokens"] = True
        self._index_added_tokens()
        return count

    def _index_added_tokens(self) -> None:
        added = self.added_tokens_decoder
        self._token_bytes = [*self._ranks, *(t.content.encode() for i, t in added.items() if i >= len(self._ranks))]
        self._added_pattern = _any_of(token.content for token in added.values())
        words = [token.content for index, token in added.items() if not token.special and index not in self._controls]
        self._word_pattern = _any_of(words) if words else None

    # llama.cpp's converter reads these two, and `model`, by the released tokenizer's names.
    @property
    def special_tokens(self) -> dict[str, int]:
        return self.get_added_vocab()

    @property
    def eos_id(self) -> int:
        return self.eos_token_id

    @property
    def vocab_size(self) -> int:
        return len(self._ranks) + CONTROL_COUNT

    def __len__(self) -> int:
        return len(self._token_bytes)

    @property
    def reply_end_ids(self) -> list[int]:
        return self.convert_tokens_to_ids([END_OF_MESSAGE, self.eos_token])

    def token_bytes(self, index: int) -> bytes:
        self._check_ids([index])
        return self._token_bytes[index]

    def get_vocab(self) -> dict[str, int]:
        return {self._convert_id_to_token(rank): rank for rank in range(len(self._ranks))} | self.added_tokens_encoder

    def _convert_id_to_token(self, index: int) -> str:
        return self.token_bytes(index).decode("latin-1").translate(_LETTER_OF_BYTE)

    def _convert_token_to_id(self, token: str) -> int:
        try:
            return self._ranks[bytes(_BYTE_OF_LETTER[letter] for letter in token)]
        except KeyError:
            return self.unk_token_id

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return self.convert_ids_to_tokens(self._text_to_ids(text, self._allows_controls(kwargs)))

    def _allows_controls(self, options: Mapping[str, Any]) -> bool:
        split = options.get("split_special_tokens", self.split_special_tokens)
        return options.get("allow_special_tokens", True) and not split

    def _text_to_ids(self, text: str, controls: bool) -> list[int]:
        pattern = self._added_pattern if controls else self._word_pattern
        ids: list[int] = []
        for piece in _safe_pieces(text):
            for position, part in enumerate(pattern.split(piece) if pattern else [piece]):
                ids += [self._added_tokens_encoder[part]] if position % 2 else self.model.encode_ordinary(part)
        return ids

    def _encode_plus(self, text: Any, text_pair: Any = None, **kwargs: Any) -> BatchEncoding:
        """Strings skip the base class's detour through token strings. It calls back here for each row of a batch."""
        if kwargs.get("return_offsets_mapping"):
            raise NotImplementedError("this tokenizer does not track character offsets")
        if not isinstance(text, str) or not isinstance(text_pair, str | None):
            return super()._encode_plus(text, text_pair, **kwargs)
        controls = self._allows_controls(kwargs)
        return self.prepare_for_model(
            self._text_to_ids(text, controls),
            None if text_pair is None else self._text_to_ids(text_pair, controls),
            padding=kwargs.pop("padding_strategy"),
            truncation=kwargs.pop("truncation_strategy"),
            prepend_batch_axis=True,
            **kwargs,
        )

    def _check_ids(self, ids: Sequence[int]) -> None:
        for index in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= index < len(self):
                raise ValueError(f"id {index} is outside the vocabulary of {len(self)} tokens")

    def _special_ids(self) -> set[int]:
        return {index for index, token in self._added_tokens_decoder.items() if token.special} | {*self.all_special_ids}

    def _decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False, **kwargs: Any) -> str:
        """Exact: the options that add or remove spaces have no effect."""
        skipped = self._special_ids() if skip_special_tokens else ()
        ids = [index for index in ([token_ids] if isinstance(token_ids, int) else token_ids) if index not in skipped]
        self._check_ids(ids)
        text = b"".join([self._token_bytes[index] for index in ids]).decode(errors="replace")
        spelled = len(self._added_pattern.findall(text))
        if spelled and spelled > sum(index in self._added_tokens_decoder for index in ids):
            text = _QuotingText(text)
            text.ids, text.sizes = ids, [len(self._token_bytes[index]) for index in ids]
        return text

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> tuple[str, ...]:
        # Writing through a link would change the checkpoint that this folder borrows its files from.
        for path in (Path(save_directory, name) for name in ("tokenizer_config.json", VOCAB_FILE)):
            if path.is_symlink() and not kwargs.get("filename_prefix"):
                path.unlink()
        with without_transformers_copy(self):
            return super().save_pretrained(save_directory, *args, **kwargs)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{VOCAB_FILE}" if filename_prefix else VOCAB_FILE)
        path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in self._ranks.items()))
        return (str(path),)

    def save_chat_templates(self, save_directory: Any, tokenizer_config: dict[str, Any], *_: Any, **__: Any) -> Any:
        """Publish the code, which holds the chat format. No template is saved, since others would try to render it."""
        publish(Path(save_directory), TOKENIZATION)
        settings = {key: value for key, value in tokenizer_config.items() if key != "chat_template"}
        earlier_map = settings.get("auto_map")
        settings["auto_map"] = (earlier_map if isinstance(earlier_map, dict) else {}) | TOKENIZER_MAP
        return settings, []

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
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
        """transformers' method, without Jinja. `kwargs` are the fields of `ChatOptions`.

        What messages spell always stays text, whatever `sanitize_control_tokens` says.
        """
        if documents or (chat_template or self.chat_template or _CHAT_TEMPLATE) != _CHAT_TEMPLATE:
            raise ValueError("Kimi-K3's chat format is built in, and takes neither documents nor a chat_template")
        if return_assistant_tokens_mask and not (tokenize and return_dict):
            raise ValueError("return_assistant_tokens_mask needs tokenize=True and return_dict=True")
        kwargs |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        options = _chat_options(tools, kwargs)
        chats, batched = as_chats(conversation)
        if batched and options.image_prompts is not None:
            raise ValueError("image_prompts belong to one conversation, and cannot be passed with a batch")
        prompts = [chat_segments(chat, options) for chat in chats]
        if not tokenize:
            texts = ["".join(segment.text for segment in prompt) for prompt in prompts]
            return texts if batched else texts[0]
        if options.image_prompts is None and any(len(part) > 1 for chat in chats for _, part in image_parts(chat)):
            warnings.warn(
                "The tokenizer cannot show images. Use the processor, or the image-text-to-text pipeline", stacklevel=2
            )
        shape = {"padding": padding, "truncation": truncation, "max_length": max_length, **(tokenizer_kwargs or {})}
        columns = self._encode_prompts(prompts, shape, return_assistant_tokens_mask)
        if not batched and return_tensors is None:
            columns = {name: rows[0] for name, rows in columns.items()}
        encoding = BatchEncoding(columns, tensor_type=return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    def _encode_prompts(self, prompts: list[list[Segment]], shape: dict[str, Any], with_mask: bool) -> dict[str, Any]:
        if not all(prompts):
            raise ValueError("the conversation is empty")
        encode = cache(self._text_to_ids)  # Most segments are the same few tags.
        columns = dict(self([[i for s in prompt for i in encode(s.text, s.control)] for prompt in prompts], **shape))
        if with_mask:
            marked = [[_GENERATED if s.generated else i for s in p for i in encode(s.text, s.control)] for p in prompts]
            rows = self(marked, **shape)["input_ids"]
            columns["assistant_masks"] = [[int(index == _GENERATED) for index in row] for row in rows]
        return columns

    def reply_parser(self, prefix: Any) -> ReplyParser:
        """A streaming parser for the reply to `prefix`, the prompt, which tells it what element the reply starts in."""
        prefixes, _ = self._as_id_rows(prefix)
        if len(prefixes) != 1:
            raise ValueError(f"a parser reads one reply, but prefix holds {len(prefixes)} prompts")
        return ReplyParser(self._token_bytes, self._controls, prefixes[0])

    def get_response_parser(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Kimi-K3's replies are parsed from ids, not by a template: use reply_parser(prefix)")

    def parse_response(self, response: Any, schema: Any = None, *, prefix: Any = None, tools: Any = None) -> Any:
        """The assistant message in a reply, or a list of them for a batch. Ids are safer than text.

        `tools` is not needed, as a reply states the type of each argument.
        """
        if schema is not None:
            raise ValueError("Kimi-K3's reply format is built in, and takes no schema")
        replies, batched = self._as_id_rows(response)
        prefixes, _ = self._as_id_rows(prefix)
        if len(prefixes) not in (1, len(replies)):
            raise ValueError(f"there are {len(replies)} replies but {len(prefixes)} prefixes")
        messages = []
        for row, reply in enumerate(replies):
            parser = ReplyParser(self._token_bytes, self._controls, prefixes[row % len(prefixes)])
            parser.feed(reply)
            parser.finish()
            messages.append(parser.message)
        return messages if batched else messages[0]

    def _as_id_rows(self, value: Any) -> tuple[list[list[int]], bool]:
        if value is None or isinstance(value, Mapping):
            raise ValueError("parsing needs the ids or text of the reply, and those of its prompt as prefix=")
        rows = value if isinstance(value, str) else to_py_obj(value)
        batched = isinstance(rows, list) and bool(rows) and isinstance(rows[0], str | list)
        return [self._recover_ids(r) if isinstance(r, str) else r for r in (rows if batched else [rows])], batched

    def _recover_ids(self, text: str) -> list[int]:
        if isinstance(text, _QuotingText):
            return text.ids
        # Split first: the cuts in long runs could fall inside a marker.
        return [index for part in self._added_pattern.split(text) for index in self._text_to_ids(part, controls=True)]


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Raises ValueError throughout, because transformers replaces the message of an OSError."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise ValueError(f"cannot read the vocabulary {path}: {error.strerror}") from error
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            spelling, rank = line.split()
            token = base64.b64decode(spelling, validate=True)
            if int(rank) != len(ranks) or token in ranks:
                raise ValueError
        except ValueError:
            expected = f"a new token in base64 and the rank {len(ranks)}"
            raise ValueError(f"{path}, line {number}: expected {expected}, found {line[:60]!r}") from None
        ranks[token] = len(ranks)
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise ValueError(f"{path} ends after {len(ranks)} tokens, with none for the byte {missing[0]:#04x}")
    return ranks


def _control_tokens(declared: Mapping[int, AddedToken], first: int, source: object) -> dict[int, AddedToken]:
    ids = range(first, first + CONTROL_COUNT)
    for index, token in declared.items():
        if index not in ids and token.content in CONTROL_NAMES.values():
            raise ValueError(
                f"{source} ends after {first} tokens, but tokenizer_config.json has {token.content} at id {index}: "
                "the file is cut short, or belongs to another model"
            )
    spelled = {token.content for index, token in declared.items() if index in ids}
    tokens = {index: AddedToken(f"<|reserved_token_{index}|>", normalized=False, special=False) for index in ids}
    for offset, name in CONTROL_NAMES.items():
        if name not in spelled:
            tokens[first + offset] = AddedToken(name, normalized=False, special=name not in (OPEN, CLOSE, SEP))
    return {index: declared.get(index, token) for index, token in tokens.items()}


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})")


def _long_runs(text: str) -> Iterable[re.Match[str]]:
    # A long run fills at least one block of half its length. Looking for that first spares ordinary text the scan.
    block = _MAX_RUN // 2
    suspect = any(_ONE_RUN.fullmatch(text, start, start + block) for start in range(0, len(text) - block, block))
    return _LONG_RUN.finditer(text) if suspect else ()


def _safe_pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _MAX_PIECE):
        piece, start = text[offset : offset + _MAX_PIECE], 0
        for run in _long_runs(piece):
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                yield piece[start:cut]
                start = cut
        yield piece[start:]


def _chat_options(tools: Sequence[Any] | None, options: dict[str, Any]) -> ChatOptions:
    for alias, name in _OPTION_ALIASES.items():
        value = options.pop(alias, None)  # Other libraries pass None for "not set".
        if value is not None and options.setdefault(name, value) != value:
            raise ValueError(f"{alias}={value!r} contradicts {name}={options[name]!r}")
    known = {field.name for field in fields(ChatOptions)}
    if unknown := options.keys() - known - {"add_special_tokens"}:
        warnings.warn(f"Kimi-K3's chat format ignores {', '.join(sorted(unknown))}", stacklevel=3)
    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise ValueError("tools must be a list of JSON schemas or of documented functions")
    return ChatOptions(tools=schemas, **{name: options[name] for name in known & options.keys()})
