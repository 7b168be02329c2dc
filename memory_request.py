"""What `device_map` and `max_memory` ask for."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .matching import bare

AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
HOST = ("cpu", "disk")
SIZE = re.compile(r"(\d+(?:\.\d*)?) ?(?:([KMGT])(I)?)?B?")


def module_prefix(name: str) -> str:
    """The same for a module of each of the three classes."""
    return bare(f"{name}.") if name else ""


@dataclasses.dataclass(frozen=True)
class MemoryRequest:
    limit: int | None
    places: Mapping[str, str]  # devices that the user chose, by the names of modules
    has_accelerator: bool = False
    distribution: Any = None

    @classmethod
    def read(cls, device_map: Any, max_memory: Any) -> "MemoryRequest":
        if max_memory is not None and not isinstance(max_memory, Mapping):
            raise ValueError(f'max_memory is {max_memory!r}, and must be a dictionary such as {{"cpu": "64GB"}}')
        limits = max_memory or {}
        for key in (key for key in limits if not isinstance(key, int) and key not in (*HOST, "mps")):
            raise ValueError(f'max_memory has the key {key!r}. Its keys are "cpu", "disk" and the numbers of GPUs')
        limit = None if (given := limits.get("cpu")) is None else parse_size(given)
        if device_map is None or device_map in AUTOMATIC:
            return cls(limit, {})
        chosen = device_map if isinstance(device_map, Mapping) else {"": device_map}
        return cls(limit, {name: parse_place(place) for name, place in chosen.items()})

    def passed_on(self, options: dict[str, Any]) -> dict[str, Any]:
        """from_pretrained's keywords for transformers, which changes the dictionaries that it is given."""
        options = options | {
            key: dict(x) for key in ("device_map", "max_memory") if isinstance(x := options.get(key), Mapping)
        }
        if self.limit is not None:
            options["max_memory"]["cpu"] = self.limit
        if options.get("device_map") in AUTOMATIC and not torch.accelerator.is_available():
            options["device_map"] = "cpu"  # it would see neither the experts nor the container's limit
        elif options.get("device_map") == "disk":
            options["device_map"] = {"": "disk"}
        return options

    def resolved(self, device_map: Mapping[str, Any] | None) -> "MemoryRequest":
        """With the map that transformers settled on."""
        devices = set(map(parse_place, (device_map or {}).values()))
        return dataclasses.replace(self, has_accelerator=bool(devices - set(HOST)))

    def check(self, names: Collection[str]) -> None:
        """`names` are those of the model's modules and tensors."""
        known = {module_prefix(name) for name in names} | {"lm_head.", "vision_tower.", "mm_projector."}
        for name in (name for name in self.places if module_prefix(name) not in known):
            remark = ". A layer's MXFP4 experts are placed together" if ".experts." in name else ""
            raise ValueError(f"device_map names {name}, which this model does not have{remark}")

    def place_of(self, name: str) -> str | None:
        """The choice for the innermost module around this one. Packed experts stay on the host, whatever it is."""
        around = [key for key in self.places if module_prefix(name).startswith(module_prefix(key))]
        place = self.places[max(around, key=lambda key: (len(module_prefix(key)), len(key)))] if around else None
        return place if place in HOST else None


def parse_place(given: Any) -> str:
    try:
        return str(given) if given == "disk" or isinstance(given, int) else torch.device(given).type
    except (RuntimeError, TypeError):
        raise ValueError(f'device_map has {given!r}, which is neither a device nor "disk"') from None


def parse_size(given: Any, name: str = "max_memory") -> int:
    """As accelerate reads a size, but also in terabytes, and never in bits."""
    if not (match := SIZE.fullmatch(str(given).strip().upper())):
        raise ValueError(f'{name} is {given!r}, and must be a number of bytes or a size such as "64GB"')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
