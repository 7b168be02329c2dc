"""Train a LoRA adapter to prefer some replies to others, with TRL's DPOTrainer. Run it again to resume.

python examples/dpo.py MODEL pairs.jsonl OUT

Each line has a `prompt`, a `chosen` reply and a `rejected` one, and each of those is a list of messages.
"""

from common import lora_config, make_parser, run, trl_settings, without_data_parallel
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

args = make_parser(__doc__).parse_args()
pairs = Dataset.from_json(args.data)

# With an adapter, the reference is the same model with the adapter switched off, so no second copy is loaded.
settings = without_data_parallel(DPOConfig(**trl_settings(args)))
run(DPOTrainer(args.model, args=settings, train_dataset=pairs, peft_config=lora_config(args, "CAUSAL_LM")))
