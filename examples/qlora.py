"""Train a QLoRA adapter: bitsandbytes holds the trunk in four bits, and the MXFP4 experts stay as they are.

python examples/qlora.py MODEL chats.jsonl OUT
"""

import torch
from common import choose_device_map, load_data, lora_config, parse_arguments, train
from peft import get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

args = parse_arguments(__doc__)
tokenizer, chats = load_data(args)

four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
model = AutoModelForCausalLM.from_pretrained(
    args.model, trust_remote_code=True, device_map=choose_device_map(), quantization_config=four_bits
)
model = get_peft_model(model, lora_config(args, "CAUSAL_LM"))
train(model, tokenizer, chats, args)
