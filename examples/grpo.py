"""Train a LoRA adapter on its own replies, with TRL's GRPOTrainer. Run it again to resume.

python examples/grpo.py MODEL questions.jsonl OUT

Each line has a `prompt`, which is a list of messages, and an `answer`. A reply is rewarded if it holds the answer.
"""

from common import lora_config, make_parser, run, trl_settings, without_data_parallel
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def holds_answer(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """TRL passes each column of the data by its name. A reply's `content` leaves out its reasoning."""
    return [float(wanted in turns[-1]["content"]) for turns, wanted in zip(completions, answer, strict=True)]


parser = make_parser(__doc__)
parser.add_argument("--max-new-tokens", type=int, default=1024)
parser.add_argument("--no-thinking", dest="thinking", action="store_false")
args = parser.parse_args()
questions = Dataset.from_json(args.data)

settings = GRPOConfig(
    **trl_settings(args),
    num_generations=args.batch,  # Each step compares this many replies to one prompt.
    max_completion_length=args.max_new_tokens,
    chat_template_kwargs={"thinking": args.thinking},
)
lora = lora_config(args, "CAUSAL_LM")
run(GRPOTrainer(args.model, holds_answer, without_data_parallel(settings), questions, peft_config=lora))
