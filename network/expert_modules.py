"""One expert as a module, so that it can be called and hooked.

The MoE multiplies by many experts at once, and calls these only if something watches them. It then passes `compute`,
which does the module's work with the weights wherever they lie at that moment.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ..internals.torch import own_modules
from .expert_lora import HOW_TO_ADAPT, Compute

GATE, UP, DOWN = "w1", "w3", "w2"  # These are the checkpoint's names for an expert's three matrices.

Activation = Callable[[Tensor, Tensor], Tensor]


def apply_mlp(multiply: Callable[[str, Tensor], Tensor], act_fn: Activation, x: Tensor) -> Tensor:
    """Return `w2(act(w1(x), w3(x)))`, given a way to multiply by the matrix with each of those names."""
    return multiply(DOWN, act_fn(multiply(GATE, x), multiply(UP, x)))


class FloatExpert(nn.ModuleDict):
    """An expert whose matrices are ordinary projections."""

    act_fn: Activation

    def __init__(self, projections: Mapping[str, nn.Module], act_fn: Activation) -> None:
        super().__init__(projections)
        vars(self)["act_fn"] = act_fn  # All the layer's experts share it, so it is no child of this one.

    def forward(self, x: Tensor, *, compute: Compute | None = None) -> Tensor:
        """Map the latents `[rows, latent]` of the tokens that chose this expert to its output, before any weight."""
        if compute is not None:
            return compute(x)
        return apply_mlp(lambda matrix, x: self[matrix](x), self.act_fn, x)


def joining_the_model(register: Callable[..., Any]) -> Callable[..., Any]:
    """Make one of `nn.Module`'s methods that add a hook call `join_model` first."""

    @functools.wraps(register)
    def join_and_register(view: "ExpertView", *args: Any, **kwargs: Any) -> Any:
        view.join_model()
        return register(view, *args, **kwargs)

    return join_and_register


class ExpertView(nn.Module):
    """A module without weights that stands for a part of a `PackedExperts`.

    The full model would have 330,000 of them. So each is made when it is asked for, and becomes one of the model's
    modules only once it is hooked. From then on, all that looks for hooks in a model finds it.
    """

    register_forward_hook = joining_the_model(nn.Module.register_forward_hook)
    register_forward_pre_hook = joining_the_model(nn.Module.register_forward_pre_hook)
    register_backward_hook = joining_the_model(nn.Module.register_backward_hook)
    register_full_backward_hook = joining_the_model(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = joining_the_model(nn.Module.register_full_backward_pre_hook)

    def join_model(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | Tensor):
            raise ValueError(
                f"{name} cannot be set on an MXFP4 expert. A forward hook can change its output. {HOW_TO_ADAPT}"
            )
        if name == "forward":
            self.join_model()
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *args: Any) -> None:
        """The `PackedExperts` has taken all the tensors under this name."""


class PackedExpert(ExpertView):
    """One MXFP4 expert, which is `experts[i]`."""

    owner: Any  # This is the `PackedExperts`.

    def __init__(self, experts: nn.Module, expert_id: int) -> None:
        super().__init__()
        self.expert_id = expert_id
        self.set_owner(experts)
        for matrix in GATE, DOWN, UP:  # Under their own names, PEFT would take them for its targets.
            self.add_module(f"{matrix}_matrix", PackedExpertMatrix(self, matrix))

    def set_owner(self, experts: nn.Module) -> None:
        vars(self)["owner"] = weakref.proxy(experts)  # Without a cycle of references, dropping the model frees it.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "owner": None}  # The copy of the owner sets this again.

    def __getitem__(self, matrix: str) -> nn.Module:
        return self.get_submodule(f"{matrix}_matrix")

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in (GATE, DOWN, UP) else super().__getattr__(name)

    def join_model(self) -> None:
        own_modules(self.owner)[str(self.expert_id)] = self

    def forward(self, x: Tensor, *, compute: Compute | None = None) -> Tensor:
        """Do what a `FloatExpert` does. A direct call leaves out any adapter."""
        if compute is not None:
            return compute(x)
        return apply_mlp(lambda matrix, x: self[matrix](x), self.owner.act_fn, x)


class PackedExpertMatrix(ExpertView):
    """The matrix "w1", "w2" or "w3" of an MXFP4 expert."""

    expert: PackedExpert

    def __init__(self, expert: PackedExpert, name: str) -> None:
        super().__init__()
        vars(self)["expert"] = expert  # It is the parent, and must live for as long as a user holds this.
        self.name = name

    def join_model(self) -> None:
        self.expert.join_model()

    def forward(self, x: Tensor, *, compute: Compute | None = None) -> Tensor:
        if compute is not None:
            return compute(x)
        experts = self.expert.owner
        return experts.ops.linear(x, experts.banks[self.name].matrix(self.expert.expert_id).to(x.device))

    @property
    def weight_packed(self) -> Tensor:
        return self.expert.owner.matrix_tensors(self.name, self.expert.expert_id)["weight_packed"]

    @property
    def weight_scale(self) -> Tensor:
        return self.expert.owner.matrix_tensors(self.name, self.expert.expert_id)["weight_scale"]
