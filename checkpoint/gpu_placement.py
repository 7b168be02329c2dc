"""Choosing the device that each part of a model runs on.

Packed experts are not placed here. They stay on the host, and offload/gpu_memory.py later fills what a GPU has left
with copies of them.
"""

from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from ..internals.torch import move_unsaved_buffers
from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..offload.gpu_memory import UNLIMITED, free_gpu_memory, min_activation_bytes
from ..offload.gpu_policy import assign_gpus
from .matching import TensorAssignment, is_classifier
from .memory_request import HOST_PLACES, DeviceMap, MemoryRequest, Place, innermost_entry, module_prefix, parse_place

CPU = torch.device("cpu")


def choose_devices(
    model: PreTrainedModel, assignment: TensorAssignment, request: MemoryRequest, device_map: DeviceMap | None
) -> dict[str, torch.device]:
    """Return the devices by the names of modules. `device_map` is the map that transformers settled on.

    The result is empty if the whole model runs on the CPU, or if it is distributed, so that transformers places it.
    """
    if device_map is None or request.distribution is not None:
        return {}
    if all(parse_place(place) in HOST_PLACES for place in device_map.values()):
        return {}
    if request.spreads_over_gpus:
        return automatic_devices(model, assignment, gpu_budgets(request.gpu_limits))
    return devices_from_map(model, device_map)


def keep_named_experts_on_host(model: PreTrainedModel, request: MemoryRequest) -> None:
    """Keep a GPU from caching a layer's packed experts if the map puts that very module on "cpu" or "disk"."""
    host_prefixes = {module_prefix(name) for name, place in request.places.items() if place in HOST_PLACES}
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts):
            module.stays_on_host = module_prefix(name) in host_prefixes


def module_groups(model: PreTrainedModel) -> list[list[str]]:
    """Group the names of the modules that must share a device, in the order of a pass. Vision comes last."""
    base_model = model.base_model
    input_group = [base_model.embed_tokens]
    layer_groups = [[layer] for layer in base_model.layers]
    output_group = [base_model.output_attn_res_norm, base_model.output_attn_res_proj, base_model.norm]
    vision_group = list(base_model.vision_modules.modules().values())
    if is_classifier(model):
        output_group.append(model.score)
    elif model.all_tied_weights_keys:
        input_group.append(model.get_output_embeddings())
    else:
        output_group.append(model.get_output_embeddings())

    names = {module: name for name, module in model.named_modules()}
    groups = []
    for modules in (input_group, *layer_groups, output_group, vision_group):
        group = [names[module] for module in modules if module is not None]
        if group:
            groups.append(group)
    return groups


# An automatic map


def gpu_budgets(limits: Mapping[int, int]) -> dict[torch.device, int]:
    """Return the bytes that each GPU may take. If `max_memory` names some GPUs, the others are not used."""
    indices = sorted(limits) if limits else range(torch.cuda.device_count())
    budgets = {}
    for index in indices:
        gpu = torch.device("cuda", index)
        budgets[gpu] = min(free_gpu_memory(gpu), limits.get(index, UNLIMITED))
    return budgets


def automatic_devices(
    model: PreTrainedModel, assignment: TensorAssignment, budgets: Mapping[torch.device, int]
) -> dict[str, torch.device]:
    """Spread the model over GPUs that have these budgets of bytes. What fits on none of them runs on the CPU.

    transformers cannot do this, as it would count packed matrices as floats, and packed experts not at all.
    """
    groups = module_groups(model)
    group_bytes = [sum(resident_bytes(model.get_submodule(name), assignment) for name in group) for group in groups]
    banks = (bank for layer_banks in assignment.experts.values() for bank in layer_banks.values())
    expert_bytes = sum(entry.nbytes for bank in banks for entry in bank.values())
    activation_bytes = min_activation_bytes(model.config.get_text_config(), model.dtype)
    gpu_indices = assign_gpus(group_bytes, expert_bytes, [budget - activation_bytes for budget in budgets.values()])

    gpus = list(budgets)
    devices: dict[str, torch.device] = {}
    for group, gpu_index in zip(groups, gpu_indices, strict=True):
        devices |= dict.fromkeys(group, CPU if gpu_index is None else gpus[gpu_index])
    return devices


def resident_bytes(module: nn.Module, assignment: TensorAssignment) -> int:
    """Count the bytes that a module always takes on its device, which are all but those of its packed experts."""
    total = 0
    for submodule in module.modules():
        if isinstance(submodule, PackedLinear):
            total += sum(entry.nbytes for entry in assignment.projections[submodule].values())
    for parameter in module.parameters():
        # A weight that a quantizer will round has a class of its own, and counts as one byte a value.
        total += parameter.nbytes if type(parameter) is nn.Parameter else parameter.numel()
    return total


# The user's own map


def devices_from_map(model: PreTrainedModel, device_map: DeviceMap) -> dict[str, torch.device]:
    """Give each group of modules the device that the map names, or raise if it names several or none."""
    experts_prefixes = {
        module_prefix(name) for name, module in model.named_modules() if isinstance(module, PackedExperts)
    }
    requested = {}
    for name, place in device_map.items():
        device = compute_device(place)
        # Packed experts may stay on the host while their layer runs on a GPU.
        is_experts_on_host = device == CPU and module_prefix(name) in experts_prefixes
        if not is_experts_on_host:
            requested[name] = device

    devices: dict[str, torch.device] = {}
    for group in module_groups(model):
        prefixes = tuple(module_prefix(name) for name in group)
        inner_names = [name for name in requested if module_prefix(name).startswith(prefixes)]
        group_device, *other_devices = {innermost_entry(requested, name) for name in (*group, *inner_names)}
        if group_device is None or other_devices:
            raise ValueError(
                f"device_map must give {' and '.join(group)} one device. Only MXFP4 experts may stay on the host"
            )
        devices |= dict.fromkeys(group, group_device)
    return devices


def compute_device(place: Place) -> torch.device:
    """Return the device that runs a module in this place. Unlike accelerate's, "cpu" and "disk" run it on the CPU."""
    if parse_place(place) in HOST_PLACES:
        return CPU
    if isinstance(place, int):
        return torch.device("cuda", place)
    device = torch.device(place)
    if device == torch.device("cuda"):
        return torch.device("cuda", torch.cuda.current_device())
    return device


# After loading


def finish_placement(model: PreTrainedModel, devices: Mapping[str, torch.device]) -> None:
    """Move the buffers and the packed projections that transformers did not load, and so left behind.

    accelerate's hooks are not needed, since the model itself moves its activations from one device to the next.
    """
    for name, device in devices.items():
        for module in model.get_submodule(name).modules():
            move_unsaved_buffers(module, device)
            if isinstance(module, PackedLinear):
                module.follow_anchor()
    if "score" in devices:  # transformers has drawn a new head on the first device.
        model.score.to(devices["score"])
    if len(set(devices.values())) > 1:
        # The CPU stays a `torch.device`. On finding the string "cpu", PEFT would have accelerate place the model again.
        model.hf_device_map = {
            name: device.index if device.type == "cuda" else device for name, device in devices.items()
        }
