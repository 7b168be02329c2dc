"""Which device each part of a model goes on, and how much of a card is left for experts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..offload.gpu_memory import UNLIMITED, free_gpu_memory, min_activation_bytes
from ..offload.gpu_policy import spread
from .matching import TensorAssignment
from .memory_request import HOST, MemoryRequest, innermost, module_prefix, parse_place

CPU = torch.device("cpu")


def whole_parts(model: Any) -> list[list[str]]:
    """The names of the modules that must share a device, in the order of a pass. The vision tower's come last."""
    names, base = {module: name for name, module in model.named_modules()}, model.base_model
    first, last = [base.embed_tokens], [base.output_attn_res_norm, base.output_attn_res_proj, base.norm]
    (first if model.all_tied_weights_keys else last).append(model.get_output_embeddings())
    towers = list(base.vision_modules.modules().values())
    parts = [first, *([layer] for layer in base.layers), last, towers]
    return [own for part in parts if (own := [names[module] for module in part if module is not None])]


def trunk_bytes(module: nn.Module, claims: TensorAssignment) -> int:
    packed = (
        entry for x in module.modules() if isinstance(x, PackedLinear) for entry in claims.projections[x].values()
    )
    plain = (x.nbytes if type(x) is nn.Parameter else x.numel() for x in module.parameters())  # a quantizer's: a byte
    return sum(entry.nbytes for entry in packed) + sum(plain)


def automatic_devices(
    model: Any, claims: TensorAssignment, rooms: Mapping[torch.device, int]
) -> dict[str, torch.device]:
    """transformers would count packed matrices as floats, and the experts not at all."""
    parts, cards, work = (
        whole_parts(model),
        list(rooms),
        min_activation_bytes(model.config.get_text_config(), model.dtype),
    )
    sizes = [sum(trunk_bytes(model.get_submodule(name), claims) for name in part) for part in parts]
    experts = sum(
        entry.nbytes for banks in claims.experts.values() for bank in banks.values() for entry in bank.values()
    )
    places = spread(sizes, experts, [room - work for room in rooms.values()])
    return {
        name: CPU if card is None else cards[card] for part, card in zip(parts, places, strict=True) for name in part
    }


def chosen_devices(model: Any, device_map: Mapping[str, Any]) -> dict[str, torch.device]:
    """A part that the map puts on "cpu" or "disk" also runs on the CPU."""
    given = {key: as_device(place) for key, place in device_map.items()}
    devices: dict[str, torch.device] = {}
    packed = {module_prefix(name) for name, x in model.named_modules() if isinstance(x, PackedExperts)}
    trunk = {key: device for key, device in given.items() if device != CPU or module_prefix(key) not in packed}
    for part in whole_parts(model):
        inner = [key for key in trunk if module_prefix(key).startswith(tuple(map(module_prefix, part)))]
        found = {innermost(trunk, name) for name in (*part, *inner)}
        if len(found) > 1 or None in found:
            raise ValueError(
                f"device_map must give {' and '.join(part)} one device. Only MXFP4 experts may stay on the host"
            )
        devices |= dict.fromkeys(part, found.pop())
    return devices


def as_device(place: Any) -> torch.device:
    if parse_place(place) in HOST:
        return CPU
    device = torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def choose_devices(
    model: Any, claims: TensorAssignment, request: MemoryRequest, device_map: Any
) -> dict[str, torch.device]:
    """From the map that transformers settled on. Empty if all is on the host, or if a mesh places it."""
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts):
            module.stays_on_host = any(
                module_prefix(key) == module_prefix(name) and x in HOST for key, x in request.places.items()
            )
    if request.distribution is not None or all(parse_place(x) in HOST for x in (device_map or {}).values()):
        return {}
    if not request.is_automatic:
        return chosen_devices(model, device_map)
    cards = [torch.device("cuda", index) for index in sorted(request.gpu_limits) or range(torch.cuda.device_count())]
    return automatic_devices(
        model, claims, {x: min(free_gpu_memory(x), request.gpu_limits.get(x.index, UNLIMITED)) for x in cards}
    )


def finish_placement(model: Any, devices: Mapping[str, torch.device]) -> None:
    """Move what is in no state dict. Nothing is left to accelerate's hooks: the model hands its tensors on itself."""
    for name, device in devices.items():
        for module in model.get_submodule(name).modules():
            for key in module._non_persistent_buffers_set:
                module._buffers[key] = module._buffers[key].to(device)
            if isinstance(module, PackedLinear):
                module.follow_anchor()
    if len(set(devices.values())) > 1:
        # On finding the string "cpu" here, PEFT would have accelerate place the model again.
        model.hf_device_map = {name: x.index if x.type == "cuda" else x for name, x in devices.items()}
