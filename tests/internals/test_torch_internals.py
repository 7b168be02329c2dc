"""What internals/torch.py assumes of torch."""

import pytest
import torch
from torch import nn

from kimi_k3.internals import torch as internals

aten = torch.ops.aten


def test_tracing_autocast_and_the_backward_pass_are_noticed():
    questions = internals.is_being_traced, internals.is_any_autocast_enabled, internals.is_in_backward_pass
    answers = []

    def ask(x):
        answers.append([question() for question in questions])
        return x

    x = ask(torch.ones(2, requires_grad=True))
    torch.func.vmap(ask)(x)
    with torch.autocast("cpu"):
        ask(x)
    x.register_hook(ask)
    x.sum().backward()
    assert answers == [[False, False, False], [True, False, False], [False, True, False], [False, False, True]]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_noticed(kind):
    module = nn.Linear(1, 1)
    with getattr(module, f"register_{kind}_hook")(print):
        assert internals.is_hooked(module) and not internals.has_global_hooks()
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert internals.is_hooked(module) and internals.has_global_hooks()
    assert not internals.is_hooked(module)


def test_a_modules_tables_are_live():
    module = nn.Module()
    readers = "own_modules", "own_parameters", "own_buffers", "forward_hooks", "forward_pre_hooks"
    tables = [getattr(internals, reader)(module) for reader in readers]
    module.child, module.weight, module.setting = nn.Tanh(), nn.Parameter(torch.ones(1)), 1
    module.register_buffer("count", torch.ones(1))
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    assert [len(table) for table in tables] == [1] * 5
    assert vars(module).keys() - internals.MODULE_ATTRIBUTES == {"setting"}


def test_only_unsaved_buffers_are_moved():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    internals.move_unsaved_buffers(module, torch.device("meta"))
    assert module.unsaved.is_meta and module.saved.is_cpu


def test_an_ops_schema_says_what_it_writes():
    a, b, out = torch.ones(3, 1)
    assert internals.is_mutating(aten.add_.Tensor) and not internals.is_mutating(aten.add.Tensor)
    assert internals.written_arguments(aten.add_.Tensor, (a, b), {})[0] is a
    assert internals.written_arguments(aten.add.out, (a, b), {"out": out})[0] is out
    assert internals.written_arguments(torch.ops.c10d.broadcast_.default, ([a], None), {})[0][0] is a
    assert not internals.written_arguments(torch.ops.c10d.send.default, ([a], None), {})
    assert internals.is_composite(aten.to.dtype) and not internals.is_composite(internals.TO_COPY)


def test_a_wrapper_subclass_gets_its_ops_dispatched():
    class Wrapper(torch.Tensor):
        __torch_function__ = internals.DISABLED_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(func is internals.TO_COPY)

    wrapper = internals.make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.float32, device="cpu")
    assert wrapper.shape == (2, 3) and wrapper.double().item() is True


def test_subclasses_can_be_ignored():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    x = torch.ones(2).as_subclass(Refusing)
    with internals.subclasses_ignored():
        assert x.sum().item() == 2


def test_trees_flatten_and_come_back():
    leaves, structure = internals.tree_flatten(([torch.ones(1)], None, 2.0))
    tree = internals.tree_map_only(torch.Tensor, torch.Tensor.item, internals.tree_unflatten(leaves, structure))
    assert tree == ([1.0], None, 2.0) and internals.tree_leaves(tree) == [1.0, None, 2.0]


def test_a_callback_comes_after_the_last_gradient():
    weight = torch.ones(2, requires_grad=True)
    seen = []
    output = (3 * weight).sum()
    output.register_hook(lambda _: internals.call_after_backward(lambda: seen.append(weight.grad.tolist())))
    output.backward()
    assert seen == [[3, 3]]
