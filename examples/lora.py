"""Train a LoRA adapter on a JSONL file of chats. Run it again to resume.

python examples/lora.py MODEL chats.jsonl OUT [--targets w1 w2 w3]
"""

from common import choose_device_map, load_data, lora_config, parse_arguments, train
from peft import get_peft_model
from transformers import AutoModelForCausalLM

args = parse_arguments(__doc__)
tokenizer, chats = load_data(args)

model = AutoModelForCausalLM.from_pretrained(args.model, trust_remote_code=True, device_map=choose_device_map())
model = get_peft_model(model, lora_config(args, "CAUSAL_LM"))
train(model, tokenizer, chats, args)
