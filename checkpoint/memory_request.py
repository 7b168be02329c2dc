"""Reading and checking what `from_pretrained`'s `device_map` and `max_memory` ask for."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch

from ..offload.budget import parse_size
from ..training.parallel import DeferredSharding
from .matching import HEAD_PREFIX, SCORE_PREFIX, VISION_PREFIXES
from .quirks import strip_model_prefix

Value = TypeVar("Value")
Place = str | int | torch.device  # A value of a device map is a device, the number of a GPU, or "disk".
DeviceMap = Mapping[str, Place]

AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
HOST_PLACES = ("cpu", "disk")


@dataclasses.dataclass(frozen=True)
class MemoryRequest:
    """Where the user wants a model's weights. The last two fields are filled in while the model loads."""

    host_limit: int | None  # This is `max_memory["cpu"]`, in bytes.
    gpu_limits: Mapping[int, int]  # These are the rest of `max_memory`, by the number of the GPU.
    places: Mapping[str, str]  # This is the user's own map, with each value as `parse_place` spells it.
    spreads_over_gpus: bool = False  # The map is automatic, and the machine has a GPU.
    # This is the device of each module. It stays empty if the whole model runs on the CPU.
    devices: Mapping[str, torch.device] = dataclasses.field(default_factory=dict)
    distribution: DeferredSharding | None = None  # It is set if several processes share the model.

    @classmethod
    def parse(cls, device_map: DeviceMap | Place | None, max_memory: object) -> "MemoryRequest":
        """Parse the two keywords as the user gave them, and raise a `ValueError` that names any mistake."""
        host_limit, gpu_limits = parse_max_memory(max_memory)
        if device_map is None:
            return cls(host_limit, gpu_limits, places={})
        if device_map in AUTOMATIC_MAPS:
            return cls(host_limit, gpu_limits, places={}, spreads_over_gpus=torch.cuda.is_available())
        if not isinstance(device_map, Mapping):
            device_map = {"": device_map}
        return cls(host_limit, gpu_limits, places={name: parse_place(place) for name, place in device_map.items()})

    def transformers_kwargs(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return `from_pretrained`'s keywords in the form that transformers should get them."""
        kwargs = dict(kwargs)
        for key in ("device_map", "max_memory"):
            if isinstance(kwargs.get(key), Mapping):
                kwargs[key] = dict(kwargs[key])  # transformers changes the dictionaries that it is given.
        if self.host_limit is not None:
            kwargs["max_memory"]["cpu"] = self.host_limit

        if kwargs.get("device_map") in AUTOMATIC_MAPS:
            # transformers would see neither the packed experts nor the container's limit. So it gets a single
            # device, and `choose_devices` spreads the model later. Other accelerators, such as a Mac's, have no
            # kernels for packed experts, and would be far slower than the CPU.
            kwargs["device_map"] = {"": 0 if self.spreads_over_gpus else "cpu"}
        elif kwargs.get("device_map") == "disk":
            kwargs["device_map"] = {"": "disk"}
        return kwargs

    def check_names(self, model_names: Collection[str]) -> None:
        """Raise if the map names anything but these modules and tensors, a head, or the vision tower."""
        known_prefixes = {module_prefix(name) for name in model_names} | {HEAD_PREFIX, SCORE_PREFIX, *VISION_PREFIXES}
        for name in self.places:
            if module_prefix(name) not in known_prefixes:
                hint = ". A layer's MXFP4 experts are placed together" if ".experts." in name else ""
                raise ValueError(f"device_map names {name}, which this model does not have{hint}")

    def host_place_of(self, name: str) -> str | None:
        """Return "cpu" or "disk" if the user chose that for a module, and None to leave it to the budget.

        A GPU also gives None, because the host holds packed experts even if they run on a GPU.
        """
        place = innermost_entry(self.places, name)
        return place if place in HOST_PLACES else None

    def is_on_host(self, name: str) -> bool:
        """Tell whether a module or a tensor is used on the CPU."""
        device = innermost_entry(self.devices, name)
        return device is None or device.type == "cpu"


def parse_max_memory(max_memory: object) -> tuple[int | None, dict[int, int]]:
    """Return the host's limit and those of the GPUs, in bytes."""
    if max_memory is None:
        return None, {}
    if not isinstance(max_memory, Mapping):
        raise ValueError(f'max_memory is {max_memory!r}, and must be a dictionary such as {{"cpu": "64GB"}}')
    for key in max_memory:
        if not isinstance(key, int) and key not in (*HOST_PLACES, "mps"):
            raise ValueError(f'max_memory has the key {key!r}. Its keys are "cpu", "disk" and the numbers of GPUs')

    host_size = max_memory.get("cpu")
    host_limit = None if host_size is None else parse_size(host_size)
    gpu_limits = {key: parse_size(size) for key, size in max_memory.items() if isinstance(key, int)}
    return host_limit, gpu_limits


def parse_place(place: Place) -> str:
    """Spell a value of a device map as "disk", a GPU's number such as "0", or a type of device such as "cpu"."""
    try:
        if place == "disk" or isinstance(place, int):
            return str(place)
        return torch.device(place).type
    except (RuntimeError, TypeError):
        raise ValueError(f'device_map has {place!r}, which is neither a device nor "disk"') from None


def module_prefix(name: str) -> str:
    """Return what the names within a module start with, spelled the same for all model classes."""
    return strip_model_prefix(f"{name}.") if name else ""


def innermost_entry(by_module: Mapping[str, Value], name: str) -> Value | None:
    """Look up the innermost module that is `name` or contains it, as device maps are read."""
    enclosing = [key for key in by_module if module_prefix(name).startswith(module_prefix(key))]
    if not enclosing:
        return None
    # "" and "model" have the same prefix, so the length of the key itself breaks a tie.
    return by_module[max(enclosing, key=lambda key: (len(module_prefix(key)), len(key)))]
