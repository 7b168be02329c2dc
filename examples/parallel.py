"""Full training of the trunk on several processes: FSDP2 shards it, and each rank reads only its own experts.

torchrun --nproc-per-node 2 examples/parallel.py MODEL chats.jsonl OUT
"""

import os

import torch
from common import parse_arguments
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq
from transformers.distributed import DistributedConfig

args, tokenizer, chats = parse_arguments(__doc__)
ranks = int(os.environ["WORLD_SIZE"])
layout = DistributedConfig(fsdp_size=ranks, ep_size=ranks)  # or tp_size=ranks, with the same batches on every rank
model = AutoModelForCausalLM.from_pretrained(
    args.model, trust_remote_code=True, dtype=torch.float32, distributed_config=layout
)
model.train().gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters(), args.rate)
sampler: DistributedSampler = DistributedSampler(chats)
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for batch in DataLoader(chats, args.batch, sampler=sampler, collate_fn=DataCollatorForSeq2Seq(tokenizer)):
        loss = model(**batch.to(model.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
model.save_pretrained(args.out)  # on every rank; the first one writes
if torch.distributed.get_rank() == 0:
    tokenizer.save_pretrained(args.out)
torch.distributed.destroy_process_group()
