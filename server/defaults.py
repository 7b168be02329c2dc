"""How the command and the server generate when nobody says: as the checkpoint states, or at temperature 1 with no cut.

transformers' own defaults, greedy decoding and `top_k=50`, never apply.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from transformers import GenerationConfig

MAX_GREEDY_TEMPERATURE = 1e-6

# The type of each number that is honoured, and its least and greatest values.
RANGES = {
    "temperature": (float, 0, math.inf),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, math.inf),
    "min_p": (float, 0, 1),
    "typical_p": (float, 1e-6, 1),
    "repetition_penalty": (float, 1e-6, math.inf),
    "no_repeat_ngram_size": (int, 0, math.inf),
    "max_new_tokens": (int, 1, math.inf),
    "max_length": (int, 1, math.inf),
}
# These would change a reply, and are not implemented. Each is listed with the value at which it does nothing.
UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("penalty_alpha", "frequency_penalty", "presence_penalty", "token_healing"), 0),
    **dict.fromkeys(("force_words_ids", "constraints", "stop_strings", "dola_layers"), None),
}
# The command leaves these to transformers' `generate`, but the server's `Sampler` lacks them.
COMMAND_ONLY = {
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("top_h", "max_time", "watermarking_config"), None),
}


@dataclasses.dataclass(frozen=True)
class GenerationSettings:
    """The settings for one reply, with the names and the meanings that they have in transformers."""

    do_sample: bool = True
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    max_new_tokens: int | None = None
    max_length: int | None = None
    end_ids: tuple[int, ...] = ()

    @classmethod
    def from_checkpoint(cls, config: GenerationConfig, tokenizer_end_ids: list[int], for_server: bool = True) -> Self:
        """Take what a checkpoint states, and refuse what would otherwise be dropped."""
        stated = {name: value for name, value in config.to_dict().items() if value not in (None, [])}
        check_settings(stated, for_server)
        numbers = {name: number_type(stated[name]) for name, (number_type, _, _) in RANGES.items() if name in stated}
        end_ids = tuple(dict.fromkeys([*tokenizer_end_ids, *read_end_ids(stated)]))
        return cls(do_sample=stated.get("do_sample", True), end_ids=end_ids, **numbers)

    def with_choices(self, temperature: float | None, top_p: float | None, top_k: int | None = None) -> Self:
        """Apply what the user chose. Choosing any of these asks for sampling, even of a greedy checkpoint."""
        choices = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        chosen: dict[str, Any] = {name: value for name, value in choices.items() if value is not None}
        return dataclasses.replace(self, do_sample=self.do_sample or bool(chosen), **chosen)

    @property
    def is_greedy(self) -> bool:
        return not self.do_sample or self.temperature <= MAX_GREEDY_TEMPERATURE

    def default_reply_tokens(self, prompt_length: int, otherwise: int) -> int:
        """Return the limit on a reply for which the user gave none."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.max_length is None or prompt_length >= self.max_length:  # A chat may outgrow the stated length.
            return otherwise
        return min(otherwise, self.max_length - prompt_length)

    def generate_options(self) -> dict[str, Any]:
        """Return the keywords that make `generate` choose tokens as the server's `Sampler` does."""
        sampling: dict[str, float | None] = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": max(self.top_k, 0),
            "min_p": self.min_p or None,
            "typical_p": self.typical_p,
        }
        if self.is_greedy:  # transformers warns of any setting for sampling that greedy decoding leaves unused.
            sampling = dict.fromkeys(sampling)
        return sampling | {
            "do_sample": not self.is_greedy,
            "repetition_penalty": self.repetition_penalty,
            "no_repeat_ngram_size": self.no_repeat_ngram_size,
            "eos_token_id": list(self.end_ids),
        }


def check_settings(stated: Mapping[str, Any], for_server: bool) -> None:
    for name, value in stated.items():
        if name in UNSUPPORTED and value != UNSUPPORTED[name]:
            raise setting_error(name, value, "which the command and the server do not implement. Remove it")
        if for_server and name in COMMAND_ONLY and value != COMMAND_ONLY[name]:
            raise setting_error(name, value, "which the server does not implement. Remove it")
        if name == "do_sample" and not isinstance(value, bool):
            raise setting_error(name, value, "which must be true or false")
        if name in RANGES:
            number_type, least, greatest = RANGES[name]
            is_in_range = type(value) in (int, float) and math.isfinite(value) and least <= value <= greatest
            if not is_in_range or number_type(value) != value:
                kind = "a whole number" if number_type is int else "a number"
                raise setting_error(name, value, f"which must be {kind} from {least} to {greatest}")


def read_end_ids(stated: Mapping[str, Any]) -> list[int]:
    value = stated.get("eos_token_id", [])
    end_ids = value if isinstance(value, list) else [value]
    if not all(type(token_id) is int and token_id >= 0 for token_id in end_ids):
        raise setting_error("eos_token_id", value, "which must be an id or a list of ids")
    return end_ids


def setting_error(name: str, value: object, reason: str) -> ValueError:
    return ValueError(f"The checkpoint's generation_config.json or config.json sets {name} to {value!r}, {reason}")
