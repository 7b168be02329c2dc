"""The base class of the models: their back end, and their ways to be loaded, cast, adapted and saved."""

import dataclasses
import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from .chat.settings_files import HUB_OPTIONS, find_settings, read_as_transformers, read_settings
from .checkpoint.gpu_placement import finish_placement
from .checkpoint.loading import open_checkpoint
from .checkpoint.matching import HEAD_PREFIX, update_packed_format
from .checkpoint.memory_report import MemoryReport, report_memory
from .checkpoint.memory_request import MemoryRequest
from .checkpoint.quirks import ALWAYS_FLOAT32, sanitize
from .checkpoint.saving import save_adapter, save_checkpoint
from .files.hub_cache import HubCommit
from .internals.peft import register_default_targets
from .internals.transformers import LoadingHooks, clear_derived_flag, has_own_adapter
from .network.experts import FloatExperts, PackedExperts
from .network.indexer import Indexer
from .network.initialization import initialize
from .network.linear import PackedLinear, bind_ops
from .network.moe import LatentMoE
from .ops.dispatch import choose_ops
from .publisher import PROCESSOR_FILE
from .training.merging import merge_adapters
from .training.parallel import DeferredSharding, gather_on_first_rank
from .training.peft_checks import DEFAULT_LORA_TARGETS, check_modules_to_save, check_target_parameters, prepare_layers
from .training.provenance import pin_revision, tag_with_source
from .training.trainer_fsdp import leave_out, left_out_tensors
from .weights.headers import read_index
from .weights.packed_tensor import as_attributes

# transformers does not pass `max_memory`, or the map as the user gave it, on to the method that loads the weights.
CURRENT_REQUEST: ContextVar[MemoryRequest] = ContextVar("current_request")
# transformers does not check the types of these generation settings, and would take the text "false" for true.
NUMBERS_AND_SWITCHES = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos_token_id")
# Older versions of transformers wrote these defaults of theirs into every config.json, including the released one.
BOILERPLATE = {"do_sample": False, "top_k": 50, "max_length": 20}
HEAD_WEIGHT = f"{HEAD_PREFIX}weight"


def find_base_settings(
    name_or_path: str | os.PathLike[str] | None, filename: str, options: dict[str, Any]
) -> Path | None:
    """Find a file of the checkpoint that `from_pretrained` loads. For an adapter, that is its base model."""
    if name_or_path is None:
        return None
    hub_options = {key: options[key] for key in (*HUB_OPTIONS, "proxies") if key in options}
    _, base, _ = maybe_load_adapters(name_or_path, hub_options, **(options.get("adapter_kwargs") or {}))
    return find_settings(base, filename, options)


def check_generation_config(settings: dict[str, Any], path: Path) -> None:
    """Raise if the generation config that was read from this file cannot be used."""
    for name in NUMBERS_AND_SWITCHES:
        if isinstance(settings.get(name), str):
            raise ValueError(f"{path} has the text {settings[name]!r} for {name}, which takes no text")
    try:
        GenerationConfig.from_dict(settings)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} holds a setting that is not valid: {error}") from error


def strip_boilerplate(config: GenerationConfig, has_own_file: bool) -> None:
    """Unset the old defaults that a generation config took from config.json, since nobody chose them."""
    was_derived = clear_derived_flag(config)
    names = [name for name, value in BOILERPLATE.items() if getattr(config, name) == value]
    # transformers leaves the mark on a config that was edited before saving, so in a file only the whole set is proof.
    if was_derived and (not has_own_file or len(names) == len(BOILERPLATE)):
        for name in names:
            setattr(config, name, None)


def resize_rows(head: Tensor, num_rows: int) -> Tensor:
    """Cut or extend a head. New rows are the mean of the old ones, so that a new token is never the likeliest."""
    if num_rows <= len(head):
        return head[:num_rows]
    return torch.cat([head, head.mean(dim=0).expand(num_rows - len(head), -1)])


class KimiK3PreTrainedModel(LoadingHooks):
    """What all the classes of modeling_kimi_k3.py have in common."""

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["KimiK3DecoderLayer", "VisionTower"]
    # These are listed so that bitsandbytes leaves their single rows alone.
    _keep_in_fp32_modules = ["self_attention_res_proj", "mlp_res_proj", "output_attn_res_proj"]
    _keep_in_fp32_modules_strict = list(ALWAYS_FLOAT32)
    _skip_keys_device_placement = ["past_key_values", "cache"]

    def __init__(self, config: PreTrainedConfig, backend: str) -> None:
        config.get_text_config().check()  # The keywords of `from_pretrained` may have changed it since it was made.
        super().__init__(config)
        self.ops = choose_ops(backend)
        self.loss_type = "ForCausalLM"
        # Stored tensors that this class does not run, such as the vision tower's, are saved again as they came.
        self.carried_tensors: dict[str, Tensor] = {}
        # The weights were trained with the checkpoint's preprocessor_config.json, so that is saved again too.
        self.processor_settings: dict[str, Any] | None = None
        # A class that cannot generate keeps the bytes of generation_config.json, for the `lm_head` that it carries.
        self.carried_generation_config: bytes | None = None
        # `sanitize` reshapes some tensors, and saving gives them these shapes back. The base model's table is used.
        self.stored_shapes: dict[str, tuple[int, ...]] = {}
        self.hub_commit: HubCommit | None = None  # The shards are this commit's, which an adapter records.
        self.register_state_dict_post_hook(leave_out)
        register_default_targets(config.model_type, DEFAULT_LORA_TARGETS)

    def post_init(self) -> None:
        super().post_init()
        if self.device.type != "meta":  # `from_pretrained` binds them later, after a quantizer has had its turn.
            bind_ops(self, self.ops)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if not initialize(module, self.config.get_text_config().initializer_range):
            super()._init_weights(module)

    @property
    def backend(self) -> str:
        """The back end that is in use where the model is now."""
        return self.ops.backend_name(self.device)

    def get_output_embeddings(self) -> nn.Module | None:
        """Return `lm_head`, unless this class only carries its tensors."""
        return self.lm_head if self.can_generate() else None

    def memory_report(self, measure_disk: bool = True) -> MemoryReport:
        """Report what lives where, what a token reads, and how the cache of experts has done. Print it for a table."""
        runtime = self.base_model.runtime
        runtime.check_open()
        return report_memory(self, runtime.host_memory, runtime.gpu_memory, measure_disk)

    # Changing the weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Let `to(dtype)` and `half()` leave in float32 what the checkpoints keep so."""
        self.base_model.runtime.host_memory.check_files()  # A copy would keep a changed shard's values for good.
        named_tensors = (*self.named_parameters(), *self.named_buffers())
        float32_tensors = [tensor for name, tensor in named_tensors if name.endswith(ALWAYS_FLOAT32)]
        protected = {*float32_tensors, *(tensor.grad for tensor in float32_tensors)}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and tensor in protected:
                return tensor.to(result.device)
            return result

        return super()._apply(convert, recurse)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        head = self.get_output_embeddings()
        if isinstance(head, PackedLinear):
            raise ValueError(f"The head is {head.format.name}, and cannot be resized. Use the float checkpoint")
        head_owner: Any = getattr(self, "language_model", self)
        carried = head_owner.carried_tensors
        if any(name.startswith(HEAD_PREFIX) and name != HEAD_WEIGHT for name in carried):
            raise ValueError("The checkpoint's lm_head is packed, and cannot be resized. Use the float checkpoint")
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        if HEAD_WEIGHT in carried:
            carried[HEAD_WEIGHT] = resize_rows(carried[HEAD_WEIGHT], self.config.get_text_config().vocab_size)
        bind_ops(self, self.ops)
        return embeddings

    def pack_experts(self) -> None:
        """Round float routed experts to MXFP4, in place. They can no longer be trained."""
        for module in list(self.modules()):
            if isinstance(module, LatentMoE) and isinstance(module.experts, FloatExperts):
                packed = PackedExperts(self.config.get_text_config(), module.num_experts).to(self.device, self.dtype)
                packed.pack(module.experts)
                module.experts = packed
        self.base_model.runtime.invalidate()
        update_packed_format(self)
        bind_ops(self, self.ops)

    def close(self) -> None:
        """Let go of every weight, mapping and file handle, as dropping the model does. It cannot run afterwards."""
        self.base_model.runtime.close()
        self.to("meta")
        for module in self.modules():
            if isinstance(module, PackedExperts | PackedLinear):
                module.drop_weights()
            elif isinstance(module, KimiK3PreTrainedModel):
                module.carried_tensors = {}

    # Adapters

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT sets this once it has put an adapter into the model.
            self.base_model.follow_layers()  # PEFT may have repeated some.
            check_target_parameters(value)
            pin_revision(value, self.hub_commit)
            prepare_layers(self)
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        if mode:
            check_modules_to_save(self)
        prepare_layers(self)  # PEFT does not set `peft_config` again for a further adapter, which may add layers.
        return super().train(mode)

    def merge_adapters(self, allow_rounding: bool = False) -> Self:
        """Merge the active LoRA adapters in place, and return the model without PEFT's wrappers.

        If rounding to the weights' formats would lose much of an adapter, it raises and changes nothing.
        """
        self.base_model.runtime.check_weights()
        merge_adapters(self, allow_rounding)
        return self

    # Loading

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Run transformers' method, which here also takes `backend`: "auto", "cpu" for Numba, "triton" or "torch"."""
        generation_file = find_base_settings(pretrained_model_name_or_path, GENERATION_CONFIG_NAME, kwargs)
        uses_stored_config = kwargs.get("generation_config") is None
        if generation_file is not None and uses_stored_config:  # transformers would go on without a broken file.
            check_generation_config(read_as_transformers(generation_file), generation_file)
        processor_file = find_base_settings(pretrained_model_name_or_path, PROCESSOR_FILE, kwargs)
        processor_settings = None if processor_file is None else read_settings(processor_file)
        request = MemoryRequest.parse(kwargs.get("device_map"), kwargs.get("max_memory"))
        token = CURRENT_REQUEST.set(request)
        try:
            result = super().from_pretrained(
                pretrained_model_name_or_path, *args, **request.transformers_kwargs(kwargs)
            )
            model = result[0] if isinstance(result, tuple) else result  # `output_loading_info` makes it a pair.
            model.processor_settings = processor_settings
            if model.can_generate() and uses_stored_config:
                strip_boilerplate(model.generation_config, has_own_file=generation_file is not None)
            elif not model.can_generate() and generation_file is not None:
                model.carried_generation_config = generation_file.read_bytes()
            devices = CURRENT_REQUEST.get().devices
            model.base_model.runtime.set_devices(devices, request.gpu_limits)
            finish_placement(model, devices)
            return result
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
            # transformers reads the index unchecked, and its errors do not name the file. Ours do.
            index = Path(str(pretrained_model_name_or_path), SAFE_WEIGHTS_INDEX_NAME)
            if index.is_file():
                read_index(index)
            raise
        finally:
            CURRENT_REQUEST.reset(token)

    @classmethod
    def maybe_distribute_model(cls, model: Self, distributed_config: Any, meshes: Any) -> Self:
        """Put off the sharding until `load_shards`, when the checkpoint has said what is packed."""
        if meshes is not None:
            distribution = DeferredSharding(distributed_config, meshes, super().maybe_distribute_model)
            CURRENT_REQUEST.set(dataclasses.replace(CURRENT_REQUEST.get(), distribution=distribution))
        return model

    def load_shards(
        self,
        paths: list[str],
        dtype: torch.dtype,
        device_map: dict[str, Any] | None,
        place: Callable[[dict[str, Tensor]], Any],
    ) -> Any:
        """Check and open the shards. transformers gets only the float weights that go in memory."""
        if not paths:
            raise ValueError(
                "Kimi-K3 loads from safetensors files. Save a state dict's model with save_pretrained first"
            )
        self.hub_commit = tag_with_source(self, paths)
        request = CURRENT_REQUEST.get()
        weights = open_checkpoint(self, paths, dtype, request, device_map)
        CURRENT_REQUEST.set(dataclasses.replace(request, devices=weights.devices))

        if request.distribution:
            bind_ops(self, self.ops)  # This must come first, since sharding replaces classes and methods.
            request.distribution.apply(self)
            result = place(weights.tensors)
        elif device_map:
            device_map.clear()
            device_map.update(weights.devices or {"": torch.device("cpu")})
            result = place(weights.tensors)
            # With a single device left in the map, accelerate neither hooks nor offloads anything.
            first_device = next(iter(device_map.values()))
            device_map.clear()
            device_map[""] = first_device
        else:
            result = place(weights.tensors)

        weights.bind(self)  # If this came earlier, transformers would go through every expert.
        for module in self.modules():
            if isinstance(module, Indexer):  # transformers makes every float that it loads trainable.
                module.requires_grad_(False)
        self.base_model.runtime.host_memory = weights.host_memory
        bind_ops(self, self.ops)
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, tensor in left_out_tensors(self, prefix).items():
            state_dict.setdefault(name, tensor)
        for name in self.carried_tensors:
            if prefix + name in state_dict:
                self.carried_tensors[name] = state_dict.pop(prefix + name).to("cpu", copy=True)
        if self is self.base_model:
            sanitize(state_dict, self.config)
        super()._load_from_state_dict(state_dict, prefix, *args)
        bind_ops(self, self.ops)
        self.base_model.runtime.invalidate_steps()

    # Saving

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self.carried_tensors.items()})

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            carried_tensors = vars(self).get("carried_tensors", {})
            if not any(key.startswith(f"{name}.") for key in carried_tensors):
                raise
        return as_attributes(carried_tensors, name)

    def gather_sharded_state_dict_for_save(
        self, model: nn.Module, state_dict: dict[str, Tensor], distributed_config: object, *, save_on_this_rank: bool
    ) -> dict[str, Tensor]:
        """Gather an adapter's tensors. Under FSDP, transformers would ignore them and gather the whole model."""
        if distributed_config is None:
            return state_dict
        if not save_on_this_rank:  # transformers has picked out the adapter's tensors only on the rank that writes.
            state_dict = self.get_adapter_state_dict(state_dict=state_dict)
        return gather_on_first_rank(state_dict)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "50GB",
        variant: str | None = None,
        pack_experts: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the released layout and this code. They replace the folder's older checkpoint in one step.

        `pack_experts` writes float experts as MXFP4, and leaves the model as it is. Every rank of a sharded model
        must call this. A model with an adapter from `add_adapter` or `load_adapter` saves only that adapter.
        """
        if has_own_adapter(self):
            save_adapter(self, Path(save_directory), state_dict, is_main_process, push_to_hub, **kwargs)
        elif push_to_hub:
            raise ValueError("Save first, then call model.push_to_hub(repo_id), which uploads the code's folders too")
        else:
            self.base_model.runtime.host_memory.check_files()
            self.base_model.follow_layers()
            save_checkpoint(
                self, Path(save_directory), state_dict, is_main_process, pack_experts, max_shard_size, variant
            )
