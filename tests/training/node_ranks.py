"""Run by a launcher on each of two nodes, for test_nodes.py. Each works in a folder of its own, as on two hosts."""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from helpers import assert_equal, gradients, greedy, load, logits, min_budget, random_ids
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer, TrainingArguments, set_seed
from transformers.distributed import DistributedConfig

MODEL = Path("k3")
IDS = random_ids(8, 12)
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]
rank = int(os.environ["RANK"])
assert (os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]) == ("0", "2")
whole = load(MODEL)


def check_generation(layout, prompt, num_tokens):
    """The second host reads its experts from the disk, since it has less memory than the first."""
    least = min_budget(MODEL, distributed_config=DistributedConfig(**layout))
    model = load(MODEL, distributed_config=DistributedConfig(**layout), max_memory={"cpu": least} if rank else None)
    assert torch.equal(greedy(model, prompt, num_tokens), greedy(whole, prompt, num_tokens))
    if rank:
        assert model.base_model.runtime.host_memory.expert_cache is not None
    moe = model.base_model.layers[1].block_sparse_moe
    assert moe.dispatcher.own_experts(moe.num_experts) == range(6 * rank, 6 * rank + 6)
    return model


def check_budget_of_a_replica():
    """A host that has a whole replica of the trunk needs more memory than one that has half of it."""
    sharded, replicated = (DistributedConfig(**{size: 2}) for size in ("fsdp_size", "dp_replicate_size"))
    assert min_budget(MODEL, distributed_config=replicated) > min_budget(MODEL, distributed_config=sharded)


def check_sampling(model):
    replies = []
    for each in model, whole:
        set_seed(0)
        replies.append(greedy(each, random_ids(1, 5), do_sample=True))
    assert torch.equal(*replies)


def new_model(lora):
    set_seed(0)
    model = load(MODEL)
    return get_peft_model(model, LoraConfig(target_modules=["o_proj", "w1"], task_type="CAUSAL_LM")) if lora else model


def train(out, lora, resume_from=None):
    """Returns the loss and the gradient's norm for each of three steps."""
    settings = TrainingArguments(
        out,
        use_cpu=True,
        fsdp=True,
        max_steps=3,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
    )
    # accelerate heeds `fsdp` only on accelerators, and would run DDP here. Nothing else in its FSDP needs one.
    PartialState().distributed_type = DistributedType.MULTI_GPU
    model = new_model(lora)
    trainer = Trainer(model, settings, train_dataset=ROWS)
    trainer.train(resume_from_checkpoint=resume_from)
    assert isinstance(model, FSDPModule)
    assert any(
        weight.to_local().numel() < weight.numel() for weight in model.parameters() if hasattr(weight, "to_local")
    )
    trainer.save_model()
    dist.barrier()
    return [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]


def exchange(folder):
    """Give each host the files that the other has, as rsync in both directions does."""
    for sender in range(2):
        if rank == sender:
            shutil.copytree(folder, Path(f"../host-{1 - rank}", folder), dirs_exist_ok=True)
        dist.barrier()


def check_resuming(name, lora):
    steps = train(name, lora)
    exchange(f"{name}/checkpoint-2")
    assert train(f"{name}-resumed", lora, f"{name}/checkpoint-2") == steps

    alone = new_model(lora)
    loss = alone(IDS[:4], labels=IDS[:4]).loss
    assert_equal(torch.tensor(steps[0][0]), loss)
    assert_equal(torch.tensor(steps[0][1]), torch.nn.utils.get_total_norm(gradients(alone, loss).values()))

    if rank:  # Only the first host has the results.
        return
    folders = Path(name), Path(f"{name}-resumed")
    first, resumed = (PeftModel.from_pretrained(load(MODEL), x) if lora else load(x) for x in folders)
    assert torch.equal(logits(resumed, IDS), logits(first, IDS))
    assert first(IDS, labels=IDS).loss < whole(IDS, labels=IDS).loss
    assert not any("weight_packed" in key for key in torch.load(f"{name}/checkpoint-2/pytorch_model_fsdp.bin"))


check_sampling(check_generation({"tp_size": 2, "ep_size": 2}, random_ids(2, 9), 6))
# Here each host has a prompt of its own, and the first finishes sooner.
check_generation({"fsdp_size": 2, "ep_size": 2}, random_ids(1, 5 + 4 * rank, seed=rank), 3 + 3 * rank)
check_budget_of_a_replica()
check_resuming("trunk", lora=False)
check_resuming("adapter", lora=True)
print("passed")
dist.destroy_process_group()
