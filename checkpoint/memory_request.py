"""What `device_map` and `max_memory` ask for."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..offload.budget import parse_size
from .matching import HEAD_PREFIX, VISION_PREFIXES
from .quirks import strip_model_prefix

AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
HOST = ("cpu", "disk")


def module_prefix(name: str) -> str:
    """The same for a module of each of the three classes."""
    return strip_model_prefix(f"{name}.") if name else ""


@dataclasses.dataclass(frozen=True)
class MemoryRequest:
    limit: int | None
    places: Mapping[str, str]  # devices that the user chose, by the names of modules
    gpu_limits: Mapping[int, int]
    is_automatic: bool = False  # spread over the GPUs
    devices: Mapping[str, torch.device] = dataclasses.field(default_factory=dict)  # once settled, if any is no CPU
    distribution: Any = None

    @classmethod
    def read(cls, device_map: Any, max_memory: Any) -> "MemoryRequest":
        if max_memory is not None and not isinstance(max_memory, Mapping):
            raise ValueError(f'max_memory is {max_memory!r}, and must be a dictionary such as {{"cpu": "64GB"}}')
        limits = max_memory or {}
        for key in (key for key in limits if not isinstance(key, int) and key not in (*HOST, "mps")):
            raise ValueError(f'max_memory has the key {key!r}. Its keys are "cpu", "disk" and the numbers of GPUs')
        limit = None if (given := limits.get("cpu")) is None else parse_size(given)
        gpus = {key: parse_size(size) for key, size in limits.items() if isinstance(key, int)}
        if device_map is None or device_map in AUTOMATIC:
            return cls(limit, {}, gpus, is_automatic=device_map is not None and torch.cuda.is_available())
        chosen = device_map if isinstance(device_map, Mapping) else {"": device_map}
        return cls(limit, {name: parse_place(place) for name, place in chosen.items()}, gpus)

    def passed_on(self, options: dict[str, Any]) -> dict[str, Any]:
        """from_pretrained's keywords for transformers, which changes the dictionaries that it is given."""
        options = options | {
            key: dict(x) for key in ("device_map", "max_memory") if isinstance(x := options.get(key), Mapping)
        }
        if self.limit is not None:
            options["max_memory"]["cpu"] = self.limit
        if options.get("device_map") in AUTOMATIC:  # it would see neither the experts nor the container's limit
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            options["device_map"] = {"": 0 if self.is_automatic else accelerator or "cpu"}
        elif options.get("device_map") == "disk":
            options["device_map"] = {"": "disk"}
        return options

    def check(self, names: Collection[str]) -> None:
        """`names` are those of the model's modules and tensors."""
        known = {module_prefix(name) for name in names} | {HEAD_PREFIX, *VISION_PREFIXES}
        for name in (name for name in self.places if module_prefix(name) not in known):
            remark = ". A layer's MXFP4 experts are placed together" if ".experts." in name else ""
            raise ValueError(f"device_map names {name}, which this model does not have{remark}")

    def place_of(self, name: str) -> str | None:
        """Packed experts stay on the host as well, whatever else is chosen for them."""
        return place if (place := innermost(self.places, name)) in HOST else None

    def is_on_host(self, name: str) -> bool:
        return (device := innermost(self.devices, name)) is None or device.type == "cpu"


def innermost(by_module: Mapping[str, Any], name: str) -> Any:
    """The entry for the innermost module around this one, if there is any."""
    around = [key for key in by_module if module_prefix(name).startswith(module_prefix(key))]
    return by_module[max(around, key=lambda key: (len(module_prefix(key)), len(key)))] if around else None


def parse_place(given: Any) -> str:
    try:
        return str(given) if given == "disk" or isinstance(given, int) else torch.device(given).type
    except (RuntimeError, TypeError):
        raise ValueError(f'device_map has {given!r}, which is neither a device nor "disk"') from None
