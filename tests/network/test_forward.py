"""The forward pass: its arguments, padding, packing, and the options that no expected file covers."""

import copy
import pickle

import pytest
import torch
from helpers import assert_equal, assert_same_gradients, error, gradients, greedy, load, logits, random_ids
from make_checkpoint import PRESETS, config_json
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kimi_k3 import KimiK3Config, KimiK3ForCausalLM, KimiK3ForConditionalGeneration, KimiK3TextConfig
from kimi_k3.inference.outputs import ROUTING_OUTPUTS
from kimi_k3.network.layers import GatedActivation
from kimi_k3.network.router import Router
from kimi_k3.weights import waves

PACKED_LENGTHS = [1, 2, 3, 63, 65]


def text_config(**changes):
    return KimiK3TextConfig(**config_json(PRESETS["tiny-float"])["text_config"] | changes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.mostly_slow
def test_padding_anywhere_leaves_a_row_as_it_is(model, seed):
    ids = random_ids(5, 45, seed=seed)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) > 0.4
    mask[0], mask[1], mask[2] = torch.arange(45) >= 7 + seed, torch.arange(45) < 30, torch.arange(45) == 20
    mask[3] = False
    positions = (mask.cumsum(1) - 1).masked_fill(~mask, 0) if seed % 2 else None
    padded = logits(model, ids, attention_mask=mask.long(), position_ids=positions)
    assert padded.isfinite().all()
    for row in 0, 1, 2, 4:
        assert_equal(padded[row, mask[row]], logits(model, ids[row, mask[row]][None])[0])


def test_left_padding_at_batch_size_one(model):
    ids, mask = random_ids(1, 12), (torch.arange(12) >= 5)[None]
    assert_equal(logits(model, ids, attention_mask=mask)[:, 5:], logits(model, ids[:, 5:]))


def test_padding_adds_nothing_to_the_gradients(model):
    ids = random_ids(1, 40)
    mask = (torch.arange(40) % 5 > 1)[None]
    padded = model(ids, attention_mask=mask).logits[mask].square().sum()
    bare = model(ids[mask][None]).logits.square().sum()
    assert_same_gradients(gradients(model, padded), gradients(model, bare))


@pytest.mark.parametrize("marks", ["positions", "boundaries", "positions and padding"])
@pytest.mark.mostly_slow
def test_packed_sequences_equal_separate_runs(model, marks):
    ids = random_ids(1, sum(PACKED_LENGTHS))
    options = {"position_ids": torch.cat([torch.arange(length) for length in PACKED_LENGTHS])[None]}
    packed_ids = ids
    if marks == "boundaries":
        options = {"cu_seq_lens_q": torch.tensor([0, *PACKED_LENGTHS], dtype=torch.int32).cumsum(0)}
    elif marks == "positions and padding":
        options["attention_mask"] = torch.ones_like(ids)
        options = {name: torch.nn.functional.pad(value, (3, 4)) for name, value in options.items()}
        packed_ids = torch.nn.functional.pad(ids, (3, 4))
    real = options.get("attention_mask", torch.ones_like(ids)).bool()
    separate = torch.cat([model(part).logits[0] for part in ids.split(PACKED_LENGTHS, dim=1)])
    assert_equal(logits(model, packed_ids, **options)[real], separate)
    packed = model(packed_ids, **options).logits[real]
    assert_same_gradients(gradients(model, packed.square().sum()), gradients(model, separate.square().sum()))


@torch.no_grad()
def test_arguments_and_outputs(model):
    ids = random_ids(2, 9)
    full = model(ids, output_hidden_states=True, output_router_logits=True)
    embeds = model.get_input_embeddings()(ids)
    assert len(full.hidden_states) == 10 and torch.equal(full.hidden_states[0], embeds)
    assert torch.equal(model.get_output_embeddings()(full.hidden_states[-1]), full.logits)
    assert [tuple(x.shape) for x in full.router_logits] == [(18, 12)] * 8
    assert torch.equal(model(inputs_embeds=embeds).logits, full.logits)
    assert_equal(model(ids, logits_to_keep=2).logits, full.logits[:, -2:])
    assert_equal(model(ids, logits_to_keep=torch.tensor([0, 4])).logits, full.logits[:, [0, 4]])
    loss, again = model(ids, labels=ids, use_cache=False, return_dict=False)
    assert torch.equal(again, full.logits)
    assert_equal(model(ids, labels=ids, num_items_in_batch=32).loss, loss / 2)


@torch.no_grad()
@pytest.mark.parametrize("layers", [5, 6])  # the last one opens a residual block, or does not
def test_the_last_layer_skips_only_positions_that_nothing_reads(checkpoint, layers):
    model, ids = load(checkpoint(num_hidden_layers=layers)), random_ids(2, 9)
    mask = torch.arange(9) != torch.tensor([[7], [2]])
    whole = logits(model, ids, attention_mask=mask)
    assert model.base_model(ids, positions_needed=3).last_hidden_state.shape == (2, 3, 128)
    for keep in 1, 3:
        assert_equal(logits(model, ids, attention_mask=mask, logits_to_keep=keep), whole[:, -keep:])
        assert_equal(logits(model, ids, logits_to_keep=keep), logits(model, ids)[:, -keep:])
    assert model(ids, logits_to_keep=1, output_router_logits=True).router_logits[-1].shape == (18, 12)
    routed = []
    model.base_model.layers[-1].block_sparse_moe.gate.register_forward_pre_hook(lambda _, x: routed.append(len(x[0])))
    model(ids, logits_to_keep=1)
    assert routed == [18]


def test_eager_attention_gives_its_weights(checkpoint):
    model = load(checkpoint(), attn_implementation="eager")
    output = greedy(model, random_ids(2, 5), 2, output_attentions=True, return_dict_in_generate=True)
    whole = model(output.sequences[:, :6], output_attentions=True).attentions
    assert [tuple(x.shape) for x in whole] == [(2, 4, 6, 6)] * 3
    assert_equal(output.attentions[1][0], whole[0][:, :, 5:])


def test_decoding_attends_over_latents_through_the_attention_interface(checkpoint):
    keys = []

    def watching(module, query, key, *args, **kwargs):
        keys.append(tuple(key.shape))
        return sdpa_attention_forward(module, query, key, *args, **kwargs)

    AttentionInterface.register("watching", watching)
    AttentionMaskInterface.register("watching", sdpa_mask)
    greedy(load(checkpoint(), attn_implementation="watching"), random_ids(1, 5), 2)
    # The last layer has one query even in the prompt.
    assert keys == [(1, 4, 5, 48)] * 2 + [(1, 1, 5, 80)] + [(1, 1, 6, 80)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.ones(1, 3)}, "attention_mask must have the shape"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "restart position_ids"),
        ({"inputs_embeds": torch.ones(1, 4, 128)}, "either input_ids or inputs_embeds"),
        ({"pixel_values": torch.ones(4, 3, 14, 14)}, "need grid_thws"),
        ({"input_ids": torch.ones(1, 0).long()}, "one or more tokens"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": random_ids(1, 4)} | options)


def test_waves_of_experts_do_not_change_the_result(model, monkeypatch):
    ids = random_ids(2, 30)
    whole = logits(model, ids)
    monkeypatch.setattr(waves, "WAVE_VALUES", 20 * 64)
    assert_equal(logits(model, ids), whole)


@pytest.mark.parametrize("preset", ["tiny", "tiny-float"])
def test_a_model_from_a_config_initialises_everything(preset):
    torch.use_deterministic_algorithms(True)  # fills empty memory with NaN
    try:
        assert torch.empty(3).isnan().all()
        model = KimiK3ForConditionalGeneration(KimiK3Config(**config_json(PRESETS[preset])))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(x.isfinite().all() for x in model.state_dict().values())
    ids, optimizer, losses = random_ids(2, 20), torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(4):
        losses.append(model(ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


def test_layers_follow_the_config():
    model = KimiK3ForCausalLM(text_config(moe_layer_freq=2, first_k_dense_replace=1, num_shared_experts=None))
    assert [hasattr(layer, "mlp") for layer in model.model.layers] == [True, True, False, True, False]
    assert logits(model, random_ids(1, 3)).isfinite().all()


@pytest.mark.parametrize(("chosen", "renormalize"), [(1, True), (3, True), (3, False)])
def test_softmax_routing_chooses_with_the_bias_and_weighs_without(chosen, renormalize):
    options = {"num_experts_per_token": chosen, "moe_renormalize": renormalize, "routed_scaling_factor": 2.0}
    config = text_config(moe_router_activation_func="softmax", **options)
    router = Router(config, config.num_experts)
    router.weight.data = torch.eye(12, 128)
    router.e_score_correction_bias[0] = 1.0
    x = torch.arange(128.0)[None] / 10
    _, weights, experts = router(x)
    assert set(experts[0].tolist()) == {*[0, 11, 10][:chosen]}
    scores = x[0, :12].softmax(0)[experts]
    assert_equal(weights, 2 * scores / (scores.sum() if renormalize and chosen > 1 else 1))


def test_situ_without_its_betas():
    gate, up = torch.linspace(-9, 9, 50), torch.linspace(40, -40, 50)
    activation = GatedActivation(text_config(activation_situ_beta=None, activation_situ_linear_beta=None))
    assert_equal(activation(gate, up), gate.tanh() * gate.sigmoid() * up)


@pytest.mark.parametrize("preset", ["tiny", "tiny-packed"])
@pytest.mark.slow
def test_lora_reaches_every_projection_even_those_that_a_fast_path_reads(checkpoint, preset):
    torch.manual_seed(0)
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", lora_alpha=1)
    model, ids = get_peft_model(load(checkpoint(preset)), settings), random_ids(1, 12)
    ids[0, 3], image = 149, {"pixel_values": torch.randn(4, 3, 14, 14), "grid_thws": torch.tensor([[1, 2, 2]])}
    found = gradients(model, model(ids, labels=ids, **image).loss)
    # The first layer's first attention residual has one candidate, so its query cannot matter.
    assert all("layers.0.self_attention_res_proj" in name for name, x in found.items() if not x.any())
    assert torch.equal(greedy(model, ids), greedy(model, ids, use_cache=False))


def test_hooks_run_on_modules_that_a_fast_path_reads(checkpoint):
    model, ids, calls = load(checkpoint()), random_ids(1, 6), []
    before, layer = greedy(model, ids, 3), model.base_model.layers[3]
    layer.self_attn.kv_b_proj.register_forward_hook(lambda *_: calls.append("kv"))
    layer.mlp_res_proj.register_forward_hook(lambda *_: calls.append("residual"))
    assert torch.equal(greedy(model, ids, 3), before)
    assert calls == ["kv", "residual", "residual"] * 3


def test_copies_of_a_model_compute_the_same(model):
    ids = random_ids(1, 5)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_equal(logits(other, ids), logits(model, ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "autocast"])
def test_training_in_half_precision_follows_float32(checkpoint, backend, dtype):
    folder, ids = checkpoint(num_hidden_layers=2, num_experts_per_token=12), random_ids(2, 20)  # no routing flips
    exact, half = load(folder, backend="torch"), load(folder, dtype, backend=backend)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
        loss = half(ids, labels=ids).loss
    found, want = gradients(half, loss), gradients(exact, exact(ids, labels=ids).loss)
    assert max(error(found[name], x) for name, x in want.items() if x.numel() > 1000) < 0.1


def test_a_model_still_works_after_its_memory_is_shared_with_another_process(checkpoint):
    model, ids = load(checkpoint(num_hidden_layers=2)), random_ids(1, 5)
    before = logits(model, ids)
    for tensor in model.state_dict().values():
        tensor.share_memory_()  # what torch.multiprocessing does to a model that it sends
    assert torch.equal(logits(model, ids), before)


def test_flags_on_the_whole_models_config(checkpoint):
    model = load(checkpoint(), output_hidden_states=True, output_router_logits=True)
    model.config.use_cache = False
    assert set(model(random_ids(1, 3))) == {"logits", "hidden_states", *ROUTING_OUTPUTS}


def test_a_float64_model_runs(checkpoint):
    model, ids = load(checkpoint()), random_ids(1, 5)
    want = logits(model, ids)
    assert_equal(logits(model.double(), ids), want)
