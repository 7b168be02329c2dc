"""Train the whole trunk on several processes: FSDP2 shards it, and each rank reads only its own experts.

torchrun --nproc-per-node 2 examples/parallel.py MODEL chats.jsonl OUT
"""

import os

import torch
import torch.distributed as dist
from common import load_data, parse_arguments
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq
from transformers.distributed import DistributedConfig

args = parse_arguments(__doc__)
tokenizer, chats = load_data(args)

# `tp_size` can take the place of `fsdp_size`, but every rank must then get the same batches.
world_size = int(os.environ["WORLD_SIZE"])
distributed_config = DistributedConfig(fsdp_size=world_size, ep_size=world_size)
model = AutoModelForCausalLM.from_pretrained(
    args.model, trust_remote_code=True, dtype=torch.float32, distributed_config=distributed_config
)
model.train()
model.gradient_checkpointing_enable()
is_first_rank = dist.get_rank() == 0  # `from_pretrained` has started the process group.

optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)
sampler: DistributedSampler = DistributedSampler(chats)
loader: DataLoader = DataLoader(chats, args.batch, sampler=sampler, collate_fn=DataCollatorForSeq2Seq(tokenizer))
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for batch in loader:
        loss = model(**batch.to(model.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_first_rank:
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

model.save_pretrained(args.out)  # Every rank must call this, and the first one writes.
if is_first_rank:
    tokenizer.save_pretrained(args.out)
dist.destroy_process_group()
