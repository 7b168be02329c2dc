"""The base class: initialisation, the back end, and where loading and saving leave transformers' own paths."""

import dataclasses
import json
import math
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from .adapters import HOW_TO_ADAPT, AdapterSite, check_targets, guard_merging, register_default_targets
from .backends import choose_backend
from .checkpoint import read_index
from .expert_store import FloatExperts, PackedExperts
from .gpu_placement import settle
from .kda import KimiDeltaAttention, ShortConv
from .layers import PackedLinear, bind_ops
from .loading import open_checkpoint
from .matching import describe_packing
from .memory_report import MemoryReport, report_memory
from .memory_request import MemoryRequest
from .merging import merge_adapters
from .moe import LatentMoE, Router
from .ops import Ops
from .parallel import Distribution
from .placement import Placement
from .saving import save_in_any_form
from .vision import PositionTable

ALWAYS_FLOAT32 = ("_conv1d.weight", ".A_log", ".dt_bias", ".o_norm.weight", ".e_score_correction_bias")
# transformers does not pass `max_memory`, or the map as the user gave it, on to the method that loads the weights.
REQUEST: ContextVar[MemoryRequest] = ContextVar("request")


class KimiK3PreTrainedModel(PreTrainedModel):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    is_closed = False
    _no_split_modules = ["KimiK3DecoderLayer", "VisionTower"]
    # So that bitsandbytes leaves these single rows alone.
    _keep_in_fp32_modules = ["self_attention_res_proj", "mlp_res_proj", "output_attn_res_proj"]
    _skip_keys_device_placement = ["past_key_values", "cache"]

    def __init__(self, config: Any, backend: str) -> None:
        config.get_text_config().check()  # again, since from_pretrained's keywords may have changed it
        super().__init__(config)
        self.ops = Ops(*choose_backend(backend))
        register_default_targets(config.model_type)
        self.loss_type = "ForCausalLM"
        self.carried_tensors: dict[str, Tensor] = {}

    def post_init(self) -> None:
        super().post_init()
        if self.device.type != "meta":  # from_pretrained binds after a quantizer has had its turn
            self._bind_ops()

    def _bind_ops(self) -> None:
        bind_ops(self, self.ops)

    @property
    def backend(self) -> str:
        """The one in use where the model is now."""
        if not self.ops.is_on_card(self.device):
            return self.ops.backend
        return "torch" if self.ops.on_gpu == "torch" else "triton"

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        if isinstance(head := self.get_output_embeddings(), PackedLinear):
            raise ValueError(f"The head is {head.format.name}, and cannot be resized. Use the float checkpoint")
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        self._bind_ops()
        return embeddings

    def train(self, mode: bool = True) -> nn.Module:
        """PEFT finds no parameter in a packed projection, and would train nothing there without a word."""
        for name, module in self.named_modules() if mode else ():
            if isinstance(module, PackedLinear) and ".modules_to_save." in name:
                raise ValueError(f"{name} is {module.format.name} and cannot be trained. Use LoRA or float weights")
            if isinstance(module, PackedExperts) and ".modules_to_save." in name:
                raise ValueError(f"modules_to_save holds {name}. {HOW_TO_ADAPT}")
        return super().train(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":
            check_targets(value)
            guard_merging(self)
        super().__setattr__(name, value)

    def merge_adapters(self, allow_rounding: bool = False) -> "KimiK3PreTrainedModel":
        """Merge the active LoRA adapters in place, and return the model without PEFT's wrappers.

        If rounding to the weights' formats would lose much of an adapter, it raises and changes nothing.
        """
        merge_adapters(self, allow_rounding)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`to(dtype)` and `half()` leave in float32 what the checkpoints keep so."""
        named = (*self.named_parameters(), *self.named_buffers())
        kept = {part for name, x in named if name.endswith(ALWAYS_FLOAT32) for part in (x, x.grad)}

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype != tensor.dtype and tensor in kept else result

        return super()._apply(convert, recurse)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        std = self.config.get_text_config().initializer_range
        if isinstance(module, Router):
            init.normal_(module.weight, std=std)
            init.zeros_(module.e_score_correction_bias)
        elif isinstance(module, PositionTable):
            init.normal_(module.weight, std=std)
        elif isinstance(module, ShortConv):
            bound = module.weight.shape[-1] ** -0.5
            init.uniform_(module.weight, -bound, bound)
        elif isinstance(module, KimiDeltaAttention):
            # With either gate, channels start out forgetting over about ten to a thousand tokens.
            init.zeros_(module.A_log)
            shift = math.log(-(module.gate_lower_bound or -1.0))
            init.uniform_(module.dt_bias, math.log(0.001) - shift, math.log(0.1) - shift)
        elif isinstance(module, nn.Linear | nn.Embedding):
            if not isinstance(module, PackedLinear):
                init.normal_(module.weight, std=std)
        elif not isinstance(module, AdapterSite):
            super()._init_weights(module)

    def close(self) -> None:
        """Let go of every weight, mapping and file handle, as dropping the model does. It cannot run afterwards."""
        self.to("meta")
        for module in self.modules():
            if isinstance(module, PackedExperts):
                module.banks, module.on_disk, module.on_gpu = {}, None, None
            elif isinstance(module, PackedLinear):
                module.matrix = module.on_disk = None
            elif isinstance(module, KimiK3PreTrainedModel):
                module.carried_tensors, module.is_closed = {}, True
        self.base_model.placement = Placement()

    def memory_report(self, measure_disk: bool = True) -> MemoryReport:
        """What lives where, what a token reads, and how the cache of experts has done. Print it for a table."""
        return report_memory(self, measure_disk)

    def pack_experts(self) -> None:
        """Round float routed experts to MXFP4, in place. They can no longer be trained."""
        for module in list(self.modules()):
            if isinstance(module, LatentMoE) and isinstance(module.experts, FloatExperts):
                packed = PackedExperts(self.config.get_text_config()).to(self.device, self.dtype)
                packed.pack(module.experts)
                module.experts = packed
        self.base_model.replayer.forget()
        self.base_model.cards.forget()
        describe_packing(self)
        self._bind_ops()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers' method, which also takes `backend`: "auto", "cpu" for Numba, "triton" or "torch"."""
        request = MemoryRequest.read(kwargs.get("device_map"), kwargs.get("max_memory"))
        token = REQUEST.set(request)
        try:
            result = super().from_pretrained(pretrained_model_name_or_path, *args, **request.passed_on(kwargs))
            settle(result[0] if isinstance(result, tuple) else result, REQUEST.get())
            return result
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
            # transformers reads the index unchecked, and its errors do not name the file.
            if (index := Path(str(pretrained_model_name_or_path), SAFE_WEIGHTS_INDEX_NAME)).is_file():
                read_index(index)
            raise
        finally:
            REQUEST.reset(token)

    @classmethod
    def maybe_distribute_model(cls, model: Any, distributed_config: Any, meshes: Any) -> Any:
        if meshes is not None:
            waiting = Distribution(distributed_config, meshes, super().maybe_distribute_model)
            REQUEST.set(dataclasses.replace(REQUEST.get(), distribution=waiting))
        return model

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: list[str] | None, load_config: Any, expected_keys: Any = None
    ) -> Any:
        """Check and open the shards, and hand transformers the float weights that go in memory."""
        if expected_keys is not None:  # an adapter, on a model that is loaded already
            return PreTrainedModel._load_pretrained_model(
                model, state_dict, checkpoint_files, load_config, expected_keys
            )
        if not checkpoint_files:
            raise ValueError(
                "Kimi-K3 loads from safetensors files. Save a state dict's model with save_pretrained first"
            )
        request, device_map = REQUEST.get(), load_config.device_map
        weights = open_checkpoint(model, map(str, checkpoint_files), load_config.dtype, request, device_map)
        REQUEST.set(dataclasses.replace(request, devices=weights.devices))
        if request.distribution:
            model._bind_ops()  # sharding replaces classes and methods
            request.distribution.apply(model)
        if is_ours := device_map and not request.distribution:
            device_map.clear()
            device_map.update(weights.devices or {"": torch.device("cpu")})
        result = PreTrainedModel._load_pretrained_model(model, weights.tensors, None, load_config)
        if is_ours:  # with one device in the map, accelerate neither hooks nor offloads anything
            first = next(iter(device_map.values()))
            device_map.clear()
            device_map[""] = first
        weights.bind(model)  # only now, or transformers would go through every expert
        model._bind_ops()
        return result

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self.carried_tensors.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in [name for name in self.carried_tensors if prefix + name in state_dict]:
            self.carried_tensors[name] = state_dict.pop(prefix + name).to("cpu", copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._bind_ops()
        self.base_model.replayer.forget()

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
        """Write the released layout and this code. Files are replaced only once all the new ones are whole.

        `pack_experts` writes float experts as MXFP4, and leaves the model as it is. All ranks of a sharded one call.
        """
        if getattr(self, "_hf_peft_config_loaded", False):
            super().save_pretrained(save_directory, is_main_process, state_dict, push_to_hub, **kwargs)
        elif push_to_hub:
            raise ValueError("Save first, then call model.push_to_hub(repo_id), which uploads kernels/ too")
        else:
            save_in_any_form(
                self, Path(save_directory), state_dict, is_main_process, pack_experts, max_shard_size, variant
            )
