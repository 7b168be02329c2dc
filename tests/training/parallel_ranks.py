"""Run by torchrun for test_parallel.py: each mode against one process, on every rank."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import assert_equal, greedy, load, logits, random_ids
from peft import LoraConfig, get_peft_model
from transformers.distributed import DistributedConfig

from kimi_k3.training import loss

packed, floats, prepared, k31, out = map(Path, sys.argv[2:])
dist.init_process_group("gloo")
rank = dist.get_rank()
loss.LOGITS_AT_A_TIME = 8 * 384  # so that one rank's loss is chunked, and the other's is not
# One token chooses too few experts to keep both ranks busy in every layer.
BATCHES = [random_ids(2, 11, seed=1), random_ids(1, 2, seed=2)]


def loss_of(model, ids):
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    return model(ids, attention_mask=mask, labels=ids).loss


def check(name, folder, layout, lora=None, **options):
    models = [load(folder, distributed_config=DistributedConfig(**layout), **options), load(folder)]
    batches = BATCHES if "fsdp_size" in layout else BATCHES[:1]
    own = batches[rank % len(batches)]
    for index, model in enumerate(models if lora else []):
        # With FSDP, the ranks need not draw the same adapter.
        torch.manual_seed(rank if index == 0 and "fsdp_size" in layout else 0)
        models[index] = get_peft_model(model, LoraConfig(target_modules=lora, init_lora_weights=False, lora_alpha=1))
    model, whole = models
    assert_equal(logits(model, own), logits(whole, own))
    assert torch.equal(greedy(model, own, 3), greedy(whole, own, 3))
    model.train().gradient_checkpointing_enable()
    loss_of(model, own).backward()
    (sum(loss_of(whole, ids) for ids in batches) / len(batches)).backward()
    for key, weight in whole.named_parameters():
        if weight.grad is not None:
            grad = model.get_parameter(key).grad
            assert_equal(grad.full_tensor() if hasattr(grad, "full_tensor") else grad, weight.grad)
    if lora:  # A second pass adds to the first, and its gradient comes through the logits.
        model(own, labels=own).logits.square().mean().backward()
        (sum(whole(ids).logits.square().mean() for ids in batches) / len(batches)).backward()
        for key, weight in whole.named_parameters():
            if weight.grad is not None:
                assert_equal(model.get_parameter(key).grad, weight.grad)
    else:
        assert any(x.to_local().numel() < x.numel() for x in model.parameters() if hasattr(x, "to_local"))
        for each in models:
            torch.optim.SGD(each.parameters(), 0.01, foreach=False).step()
        model.save_pretrained(out / name)
        assert_equal(logits(load(out / name), own), logits(whole, own))
    if "device_map" in options:
        experts = model.base_model.layers[1].block_sparse_moe.experts.on_disk
        assert {expert // 6 for kept in experts.cache.quotas.kept for expert in kept} == {rank}
    if rank == 0:
        print("passed", name, flush=True)


def check_broadcast_of_a_state_dict():
    model, reference = load(packed, device_map="disk"), load(packed)
    names = [name for name in model.state_dict() if ".layers.1." in name]
    tensors = model.state_dict()
    for name in names:
        if rank == 1:
            tensors[name].zero_()
        dist.broadcast(tensors[name], src=0)
    assert_equal(logits(model, BATCHES[0]), logits(reference, BATCHES[0]))


def check_ddp_with_a_frozen_indexer():
    """DDP fails in the second step if a trainable parameter got no gradient in the first."""
    model = torch.nn.parallel.DistributedDataParallel(load(k31).train())
    for _ in range(2):
        loss_of(model, BATCHES[0]).backward()


def check_saving_an_own_adapter():
    model = load(packed, distributed_config=DistributedConfig(fsdp_size=2, ep_size=2))
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(target_modules=["o_proj", "w1"], init_lora_weights=False, lora_alpha=1))
    model.save_pretrained(out / "adapter")
    whole = load(packed)
    whole.load_adapter(str(out / "adapter"))
    assert_equal(logits(whole, BATCHES[0]), logits(model, BATCHES[0]))


if sys.argv[1] == "combined":
    check_saving_an_own_adapter()
    check_broadcast_of_a_state_dict()
    check_ddp_with_a_frozen_indexer()
    check("fsdp-k31", k31, {"fsdp_size": 2})
    check("ep-fsdp", packed, {"fsdp_size": 2, "ep_size": 2}, device_map="disk")
    check("ep-tp", packed, {"tp_size": 2, "ep_size": 2})
else:
    check("fsdp", packed, {"fsdp_size": 2})
    check("fsdp-floats", floats, {"fsdp_size": 2})
    check("tp", packed, {"tp_size": 2})
    check("tp-floats", floats, {"tp_size": 2})
    check("tp-prepared", prepared, {"tp_size": 2})
    check("ep-tp-lora", packed, {"tp_size": 2, "ep_size": 2}, lora=["w1", "layer_w2"])
    check("fsdp-lora", floats, {"fsdp_size": 2}, lora=["q_proj", "w1"])
    check("ep-fsdp-lora", packed, {"fsdp_size": 2, "ep_size": 2}, lora=["o_proj", "w1", "layer_w2"])
    narrow = load(packed, "auto", distributed_config=DistributedConfig(fsdp_size=2))
    loss_of(narrow, BATCHES[rank]).backward()
    assert torch.equal(logits(narrow, BATCHES[0]), logits(load(packed, "auto"), BATCHES[0]))
dist.destroy_process_group()
