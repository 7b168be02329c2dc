"""Train a LoRA adapter and a new head to score replies, with TRL's RewardTrainer. Run it again to resume.

python examples/reward_model.py MODEL pairs.jsonl OUT

Each line has a `prompt`, a `chosen` reply and a `rejected` one, and each of those is a list of messages.
"""

from common import lora_config, make_parser, run, trl_settings, without_data_parallel
from datasets import Dataset
from trl import RewardConfig, RewardTrainer

args = make_parser(__doc__).parse_args()
pairs = Dataset.from_json(args.data)

# The task type makes PEFT train the whole head, and save it with the adapter.
settings = without_data_parallel(RewardConfig(**trl_settings(args)))
run(RewardTrainer(args.model, args=settings, train_dataset=pairs, peft_config=lora_config(args, "SEQ_CLS")))
