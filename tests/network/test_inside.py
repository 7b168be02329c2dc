"""What researchers' scripts see and change: routing, experts, the residual stream, attention and the list of layers."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from helpers import INDEXER, assert_equal, assert_same_gradients, gradients, greedy, load, logits, random_ids, stored
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

from kimi_k3.demo import MODEL

IDS = random_ids(2, 11)
SHORT = {"num_hidden_layers": 5}


@pytest.fixture(params=["tiny", "demo"])
def folder(request, checkpoint):
    return MODEL if request.param == "demo" else checkpoint()


@pytest.fixture(params=["packed", "float", "disk"])
def any_experts(request, checkpoint):
    if request.param == "float":
        return load(checkpoint("tiny-float"))
    return load(checkpoint(**SHORT), device_map="disk" if request.param == "disk" else "cpu")


def moe_of(model, index=1):
    return model.base_model.layers[index].block_sparse_moe


# Routing and experts


def test_the_reported_choices_and_weights_give_the_layers_output(any_experts):
    model, seen = any_experts, {}
    moe = moe_of(model)
    moe.routed_expert_down_proj.register_forward_hook(lambda _, __, x: seen.update(latents=x.flatten(0, 1)))
    moe.routed_expert_norm.register_forward_pre_hook(lambda _, x: seen.update(total=x[0].flatten(0, 1)))
    with torch.no_grad():
        output = model(IDS, output_router_logits=True)
        outputs = torch.stack([expert(seen["latents"]) for expert in moe.experts], dim=1)
    chosen, weights = output.chosen_experts[0], output.expert_weights[0]
    assert len(output.chosen_experts) == len(output.expert_weights) == len(output.router_logits) == 4
    assert_equal((outputs[torch.arange(22)[:, None], chosen] * weights[..., None]).sum(1), seen["total"])
    assert not torch.equal(chosen.sort().values, output.router_logits[0].topk(3).indices.sort().values)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_routing_has_gradients_under_checkpointing(checkpoint, reentrant):
    plain, checkpointed = (load(checkpoint(**SHORT)).train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = []
    for model in checkpointed, plain:
        output = model(IDS, output_router_logits=True)
        found.append(gradients(model, output.router_logits[2].square().sum() + output.expert_weights[1].square().sum()))
    assert_same_gradients(*found)


def test_hooks_on_an_expert_and_its_matrices_see_its_tokens(any_experts):
    model, seen = any_experts, {}
    moe = moe_of(model)
    with torch.no_grad():
        expected = model(IDS, output_router_logits=True)
    expert_id = int(expected.chosen_experts[0][0, 0])
    name = next(name for name, module in model.named_modules() if module is moe.experts)
    modules = {"latents": moe.routed_expert_down_proj, "expert": moe.experts[expert_id]}
    modules |= {matrix: model.get_submodule(f"{name}.{expert_id}.{matrix}") for matrix in ("w1", "w2", "w3")}
    for key, module in modules.items():
        module.register_forward_hook(lambda _, x, y, key=key: seen.update({key: (x[0], y)}))

    assert_equal(logits(model, IDS), expected.logits)
    is_chosen = (expected.chosen_experts[0] == expert_id).any(-1)
    for key in "expert", "w1", "w3":
        assert torch.equal(seen[key][0], seen["latents"][1].flatten(0, 1)[is_chosen])
    assert_equal(seen["w2"][0], moe.act_fn(seen["w1"][1], seen["w3"][1]))
    assert torch.equal(seen["expert"][1], seen["w2"][1])


@pytest.mark.parametrize("target", ["expert", "matrix", "site"])
def test_a_hook_counts_at_once_in_replayed_decoding_and_in_gradients(checkpoint, target):
    model, silenced = load(checkpoint(**SHORT)), load(checkpoint(**SHORT))
    before = greedy(model, IDS)
    moe = moe_of(model)
    modules = {"expert": moe.experts, "matrix": [expert.w2 for expert in moe.experts], "site": [moe.experts.w2]}
    hooks = [module.register_forward_hook(lambda _, __, output: output / 1e4) for module in modules[target]]
    moe_of(silenced).gate.scale /= 1e4
    del modules
    gc.collect()

    assert torch.equal(greedy(model, IDS), greedy(silenced, IDS)) and not torch.equal(greedy(model, IDS), before)
    assert_same_gradients(*(gradients(x, x(IDS, labels=IDS).loss) for x in (model, silenced)))
    for hook in hooks:
        hook.remove()
    assert torch.equal(greedy(model, IDS), before)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooked_experts_keep_their_adapters_and_their_gradients(checkpoint):
    config = LoraConfig(target_modules=["w1", "layer_w2"], init_lora_weights=False)
    model, calls = load(checkpoint(**SHORT)), []
    moe_of(model).experts[0].w1.register_forward_hook(lambda *_: None).remove()
    adapted = get_peft_model(model, config)
    expected = gradients(adapted, adapted(IDS, labels=IDS).loss)
    for expert in moe_of(model).experts:
        expert.register_full_backward_hook(lambda *_: calls.append(1))
    assert_same_gradients(gradients(adapted, adapted(IDS, labels=IDS).loss), expected)
    assert calls


def test_an_experts_module_changes_nothing_that_is_saved_or_copied(checkpoint, tmp_path):
    model = load(checkpoint(**SHORT))
    experts, num_modules = moe_of(model).experts, len(list(model.modules()))
    assert len(list(experts)) == 12 and experts[-1] is experts[11] and len(list(model.modules())) == num_modules
    with pytest.raises(ValueError, match="cannot be set on an MXFP4 expert"):
        experts[0].w1 = nn.Identity()

    experts[3].w1.register_forward_hook(print).remove()
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path)
    assert stored(tmp_path).keys() == stored(checkpoint(**SHORT)).keys()
    x = torch.randn(2, 64)
    expected = experts[3](x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    alive = weakref.ref(experts)
    del model, experts
    assert alive() is None
    for twin in copies:
        assert torch.equal(moe_of(twin).experts[3](x), expected)


# The residual stream and attention


def test_the_whole_state_after_any_layer_restores_the_clean_logits(folder):
    model, states, outputs = load(folder), [], []
    decoder = model.base_model
    hooks = [x.residual_state.register_forward_hook(lambda _, __, y: states.append(y)) for x in decoder.layers]
    hooks += [x.register_forward_hook(lambda _, __, y: outputs.append(y)) for x in decoder.layers]
    clean = logits(model, IDS)
    for hook in hooks:
        hook.remove()

    assert_equal(model.get_output_embeddings()(decoder.read_out(states[-1])), clean)
    for layer, state, output in zip(decoder.layers, states, outputs, strict=True):
        assert torch.equal(state[:, :, -1], output)
        with layer.residual_state.register_forward_hook(lambda *_, state=state: state):
            assert_equal(logits(model, IDS.flip(1)), clean)


@pytest.mark.parametrize("index", [3, 4])
def test_changing_a_layers_input_equals_changing_the_output_before_it(checkpoint, index):
    model, shift = load(checkpoint(**SHORT)), torch.linspace(-1, 1, 128)
    layers = model.base_model.layers
    with layers[index - 1].register_forward_hook(lambda _, __, output: output + shift):
        expected = logits(model, IDS)
    with layers[index].register_forward_pre_hook(lambda _, inputs: (inputs[0] + shift, *inputs[1:])):
        assert_equal(logits(model, IDS), expected)


def test_a_hook_on_the_state_counts_in_replayed_decoding(checkpoint):
    model = load(checkpoint(**SHORT))
    before = greedy(model, IDS)
    model.base_model.layers[2].residual_state.register_forward_hook(lambda _, __, state: -state)
    assert torch.equal(greedy(model, IDS), greedy(model, IDS, use_cache=False))
    assert not torch.equal(greedy(model, IDS), before)


@pytest.mark.parametrize("changes", [SHORT, INDEXER], ids=["k3", "k31"])
def test_attention_weights_get_gradients(checkpoint, changes):
    model = load(checkpoint(**changes), attn_implementation="eager")
    whole = model(IDS, output_attentions=True)
    cache = model(IDS[:, :-1], use_cache=True).past_key_values
    step = model(IDS[:, -1:], past_key_values=cache, output_attentions=True)
    for output in whole, step:
        output.attentions[0].retain_grad()
        output.logits[:, -1].square().sum().backward()
    assert whole.attentions[0].grad.any()
    assert_equal(step.attentions[0].grad, whole.attentions[0].grad[:, :, -1:])


# The list of layers

EDITS = {
    "delete one": lambda layers: layers.pop(2),
    "delete the first": lambda layers: layers.pop(0),
    "delete MLA": lambda layers: layers.pop(3),
    "swap": lambda layers: layers.insert(1, layers.pop(3)),
    "repeat": lambda layers: layers.insert(2, copy.deepcopy(layers[3])),
}


def assert_cache_changes_nothing(model):
    assert torch.equal(greedy(model, IDS), greedy(model, IDS, use_cache=False))


@pytest.mark.parametrize("source", ["tiny", "demo", "disk", "uneven", "k31"])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.mostly_slow
def test_edited_layers_give_the_same_logits_with_a_cache_and_after_reloading(checkpoint, tmp_path, edit, source):
    folder = MODEL if source == "demo" else checkpoint(**INDEXER if source == "k31" else SHORT)
    options = {"disk": {"device_map": "disk"}}.get(source, {})
    model = load(folder, **options)
    if source == "uneven":
        model.base_model.config.n_routed_experts_per_layer = [0, 12, 12, 12, 12]
    greedy(model, IDS, 3)
    EDITS[edit](model.base_model.layers)
    assert_cache_changes_nothing(model)
    model.save_pretrained(tmp_path)
    assert_equal(logits(load(tmp_path), IDS), logits(model, IDS))
    shapes = [{x.shape for name, x in stored(place).items() if name.endswith("A_log")} for place in (tmp_path, folder)]
    assert shapes[0] == shapes[1]


def test_saving_straight_after_cutting_the_list(checkpoint, tmp_path):
    model = load(checkpoint())
    model.base_model.layers = model.base_model.layers[:6]
    model.save_pretrained(tmp_path)
    assert_equal(logits(load(tmp_path), IDS), logits(model, IDS))


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapters"])
@pytest.mark.mostly_slow
def test_pefts_layer_replication(folder, tmp_path, merge):
    config = LoraConfig(layer_replication=[(0, 4), (1, 4)], target_modules=["o_proj"], init_lora_weights=False)
    model = get_peft_model(load(folder), config)
    assert [layer.layer_idx for layer in model.get_base_model().base_model.layers] == list(range(7))
    assert_cache_changes_nothing(model)
    model.save_pretrained(tmp_path)
    expected = logits(model, IDS)
    assert_equal(logits(PeftModel.from_pretrained(load(folder), tmp_path), IDS), expected)
    getattr(model, merge)().save_pretrained(tmp_path / "merged")
    assert_equal(logits(load(tmp_path / "merged"), IDS), expected)


def test_an_edit_that_cannot_be_followed_is_an_error(checkpoint, tmp_path):
    model = load(checkpoint(**SHORT))
    layers, expected = model.base_model.layers, logits(model, IDS)
    for module, words in (layers[1], "the same module as an earlier layer"), (nn.Identity(), "delete it from the list"):
        layers.append(module)
        with pytest.raises(ValueError, match=words):
            logits(model, IDS)
        layers.pop(-1)
    assert torch.equal(logits(model, IDS), expected)

    model.base_model.config.num_hidden_layers = 3
    with pytest.raises(ValueError, match="num_hidden_layers is 3"):
        logits(model, IDS)
    layers.append(copy.deepcopy(layers[0]))
    assert_cache_changes_nothing(model)
    with pytest.raises(ValueError, match="Nothing was saved"):
        model.save_pretrained(tmp_path)
