"""transformers' private interfaces. tests/internals/test_transformers_internals.py pins what is assumed of each.

The two classes turn the private methods that we must override into calls to methods of our own. What transformers
documents for models to define, such as `_init_weights` and `_no_split_modules`, stays in the model classes.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import ModelOutput, cached_file

# transformers renamed `past_key_values` to `cache` between the versions that we support.
CACHE_KEYS = ("cache", "past_key_values")
CACHE_KEY = next(field.name for field in dataclasses.fields(MoeModelOutputWithPast) if field.name in CACHE_KEYS)


def attention_implementation(config: PreTrainedConfig) -> str:
    """Return what `attn_implementation=` chose, such as "sdpa"."""
    return config._attn_implementation


def set_outlives_generate(cache: Cache, outlives: bool) -> None:
    """Say whether the cache is used after `generate`. If it is not, a GPU may run one step past the reply's end."""
    cache._is_user_defined = outlives


def dropped_mask_length(config: GenerationConfig, default: int) -> int:
    """Return the length of the attention mask that `generate` dropped because it held no padding."""
    return getattr(config, "_mask_length", default)


def skip_initialization(parameter: nn.Parameter) -> None:
    """Keep transformers from taking a parameter that it did not load for a missing one, and overwriting it."""
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]


def has_own_adapter(model: PreTrainedModel) -> bool:
    """Tell whether the model got an adapter from its own `add_adapter` or `load_adapter`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def forget_own_adapter(model: PreTrainedModel) -> None:
    model._hf_peft_config_loaded = False


def set_parallel_plans(
    model: PreTrainedModel, tensor: Mapping[str, str], expert: Mapping[str, str], fsdp: Mapping[str, str]
) -> None:
    """Replace the plans by which `distributed_config` shards the model's modules."""
    model._tp_plan = tensor
    model._ep_plan = expert
    model._fsdp_plan = fsdp


class LoadingHooks(PreTrainedModel):
    """Lets a model open its own shards, in the middle of `from_pretrained`."""

    def load_shards(
        self,
        paths: list[str],
        dtype: torch.dtype,
        device_map: dict[str, Any] | None,
        place: Callable[[dict[str, Tensor]], Any],
    ) -> Any:
        """Open the shards, and return the result of `place(tensors)`, which is transformers' own loading.

        `place` reads `device_map`, so changes to that dictionary count.
        """
        raise NotImplementedError

    @staticmethod
    def _load_pretrained_model(
        model: "LoadingHooks",
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        load_config: Any,
        expected_keys: list[str] | None = None,
    ) -> Any:
        load = PreTrainedModel._load_pretrained_model
        if expected_keys is not None:  # This is an adapter, for a model that is loaded already.
            return load(model, state_dict, checkpoint_files, load_config, expected_keys)
        place = functools.partial(load, model, checkpoint_files=None, load_config=load_config)
        paths = [str(path) for path in checkpoint_files or ()]
        return model.load_shards(paths, load_config.dtype, load_config.device_map, place)


class GenerationHooks(GenerationMixin):
    """Lets a model bring its own cache to `generate`, and feed the prompt itself."""

    def complete_config(self, config: GenerationConfig, given: Mapping[str, Any]) -> None:
        """Edit a call's own copy of the generation config, which has taken in the `given` keywords."""
        raise NotImplementedError

    def prepare_cache(self, config: GenerationConfig, model_kwargs: dict[str, Any]) -> None:
        """Put the cache into `model_kwargs`, under `CACHE_KEY`."""
        raise NotImplementedError

    def prefill(self, input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]) -> ModelOutput:
        """Feed the prompt to the cache, and return the last pass's outputs."""
        raise NotImplementedError

    def checking_drafts(
        self, input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> AbstractContextManager[None]:
        """Return the context that assisted decoding runs in."""
        raise NotImplementedError

    def _prepare_generation_config(
        self, generation_config: GenerationConfig | None, **kwargs: Any
    ) -> tuple[GenerationConfig, dict[str, Any]]:
        config, model_kwargs = super()._prepare_generation_config(generation_config, **kwargs)
        self.complete_config(config, kwargs)
        return config, model_kwargs

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any
    ) -> None:
        self.prepare_cache(generation_config, model_kwargs)

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> ModelOutput:
        if model_kwargs.get(CACHE_KEY) is None:
            return super()._prefill(input_ids, generation_config, model_kwargs, **kwargs)
        return self.prefill(input_ids, generation_config, model_kwargs)

    def _assisted_decoding(
        self, input_ids: Tensor, generation_config: GenerationConfig, inputs_tensor: Any = None, **kwargs: Any
    ) -> Any:
        with self.checking_drafts(input_ids, generation_config, kwargs):
            return super()._assisted_decoding(
                input_ids, generation_config=generation_config, inputs_tensor=inputs_tensor, **kwargs
            )


def find_optional_file(name_or_path: str | os.PathLike[str], filename: str, **hub_options: Any) -> str | None:
    """Return the local path of a file in a folder or a Hub repository, or None if it has no such file."""
    return cached_file(name_or_path, filename, _raise_exceptions_for_missing_entries=False, **hub_options)


def is_loaded_by_pipeline(kwargs: Mapping[str, object]) -> bool:
    """Tell whether `pipeline` passed these keywords to `from_pretrained`. It gives the model's to every component."""
    return "_from_pipeline" in kwargs


def clear_derived_flag(config: GenerationConfig) -> bool:
    """Remove the mark of a generation config that was derived from a model's config, and tell whether it had one."""
    was_derived = bool(config._from_model_config)
    config._from_model_config = None
    return was_derived
