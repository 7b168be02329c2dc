"""Which device each part of a model goes on, and how much of a card is left for experts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .budget import AMPLE_CHUNK, LEAST_CHUNK, Work
from .expert_store import PackedExperts
from .free_memory import free_memory
from .gpu_experts import WAVE_VALUES, Card
from .gpu_policy import spread
from .layers import PackedLinear
from .matching import Claims
from .memory_request import HOST, MemoryRequest, innermost, module_prefix, parse_place

USABLE_SHARE = 0.92  # the allocator's fragments, graphs and libraries take the rest
TORCH_WORK = 1.75  # the memory that a pass takes, over that on the CPU kernels. Most of it is for chunked KDA
CPU, UNLIMITED = torch.device("cpu"), 1 << 62


def free_on(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return free_memory() // 2
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((torch.cuda.mem_get_info(device)[0] + idle) * USABLE_SHARE)


def least_work(model: Any) -> int:
    """Of a prompt's chunk, and of a wave of its experts' rows."""
    config = model.config.get_text_config()
    wave = min(
        WAVE_VALUES,
        AMPLE_CHUNK * config.num_experts_per_token * (config.routed_expert_hidden_size or config.hidden_size),
    )
    chunk = Work(config, model.dtype.itemsize).of_pass(1, AMPLE_CHUNK, AMPLE_CHUNK)
    return int(TORCH_WORK * chunk) + 4 * model.dtype.itemsize * wave


def whole_parts(model: Any) -> list[list[str]]:
    """The names of the modules that must share a device, in the order of a pass. The vision tower's come last."""
    names, base = {module: name for name, module in model.named_modules()}, model.base_model
    first, last = [base.embed_tokens], [base.output_attn_res_norm, base.output_attn_res_proj, base.norm]
    (first if model.all_tied_weights_keys else last).append(model.get_output_embeddings())
    towers = list(base.sight.modules().values())
    parts = [first, *([layer] for layer in base.layers), last, towers]
    return [own for part in parts if (own := [names[module] for module in part if module is not None])]


def trunk_bytes(module: nn.Module, claims: Claims) -> int:
    packed = (
        entry for x in module.modules() if isinstance(x, PackedLinear) for entry in claims.projections[x].values()
    )
    plain = (x.nbytes if type(x) is nn.Parameter else x.numel() for x in module.parameters())  # a quantizer's: a byte
    return sum(entry.nbytes for entry in packed) + sum(plain)


def automatic_devices(model: Any, claims: Claims, rooms: Mapping[torch.device, int]) -> dict[str, torch.device]:
    """transformers would count packed matrices as floats, and the experts not at all."""
    parts, cards, work = whole_parts(model), list(rooms), least_work(model)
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


def choose_devices(model: Any, claims: Claims, request: MemoryRequest, device_map: Any) -> dict[str, torch.device]:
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
        model, claims, {x: min(free_on(x), request.gpu_limits.get(x.index, UNLIMITED)) for x in cards}
    )


def settle(model: Any, request: MemoryRequest) -> None:
    """Move what is in no state dict. Nothing is left to accelerate's hooks: the model hands its tensors on itself."""
    devices = request.devices
    model.base_model.cards = Cards(request.gpu_limits, is_spread=len(set(devices.values())) > 1)
    for name, device in devices.items():
        for module in model.get_submodule(name).modules():
            for key in module._non_persistent_buffers_set:
                module._buffers[key] = module._buffers[key].to(device)
            if isinstance(module, PackedLinear):
                module.follow_anchor()
    if model.base_model.cards.is_spread:
        # On finding the string "cpu" here, PEFT would have accelerate place the model again.
        model.hf_device_map = {name: x.index if x.type == "cuda" else x for name, x in devices.items()}


def open_cards(model: Any, limits: Mapping[int, int]) -> list[Card]:
    """For the layers with packed experts that run on a GPU now. `limits` are those of `max_memory`."""
    layers: dict[torch.device, list[PackedExperts]] = {}
    for layer in (layer for layer in model.base_model.layers if layer.ops.is_on_card(layer.device)):
        for module in (module for module in layer.modules() if isinstance(module, PackedExperts) and module.banks):
            layers.setdefault(layer.device, []).append(module)
    cards = []
    for device, own in layers.items():
        held = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        cards.append(Card(device, min(free_on(device), limits.get(device.index or 0, UNLIMITED) - held), own))
    return cards


class Cards:
    """A model's. They are opened by the first pass after a move, so `model.to("cuda")` works as a device map does."""

    def __init__(self, limits: Mapping[int, int] | None = None, is_spread: bool = False) -> None:
        self.limits, self.is_spread = limits or {}, is_spread
        self.work: Work
        self.forget()

    def forget(self) -> None:
        self.open: list[Card] | None = None
        self.least = self.trained = 0

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.limits, self.is_spread)

    def needed(self, rows: int, tokens: int, lengths: Sequence[int], logits: int = 1) -> int:
        others = sum(self.work.of_context(1, length, is_prompt=False) for length in lengths[1:])
        return others + int(TORCH_WORK * self.work.of_pass(rows, tokens, lengths[0] + tokens, logits))

    def holds(self, lengths: Sequence[int]) -> bool:
        """Whether caches of these lengths fit together, if the slots give way."""
        return not self.open or self.needed(1, LEAST_CHUNK, lengths) <= sum(card.room for card in self.open)

    def make_room(
        self, model: Any, rows: int, tokens: int, lengths: list[int], logits: int, is_recomputed: bool
    ) -> None:
        """For a `KimiK3Model`'s pass over caches of these lengths."""
        if self.open is None:
            self.open = open_cards(model, self.limits)
            self.least = least_work(model) if self.open else 0
            self.work = Work(model.config, model.dtype.itemsize)
        if not self.open:
            return
        needed = self.needed(rows, tokens, lengths, logits)
        if torch.is_grad_enabled():  # gradients and an optimizer's two moments, which stay between passes
            weights = *model.parameters(), *model.embed_tokens.parameters()  # the second time, for the head
            self.trained = 3 * sum(x.nbytes for x in weights if x.requires_grad) * model.training
            needed += int(TORCH_WORK * self.work.of_training(rows, tokens, is_recomputed))
        for card in self.open:
            card.leave_room(max(self.least, needed) + self.trained, model.replayer.forget)
