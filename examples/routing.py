"""Count how often each layer chooses each expert on a text, print how even that is, and plot it.

python examples/routing.py MODEL text.txt routing.png
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder that kimi-k3 attach or prepare made")
parser.add_argument("text", type=Path, help="a UTF-8 file")
parser.add_argument("plot", type=Path, help="the picture to write")
parser.add_argument("--window", type=int, default=256, help="the number of tokens in each pass")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=True)
ids = tokenizer.encode(args.text.read_text(encoding="utf-8"), split_special_tokens=True)
if not ids:
    parser.error(f"{args.text} is empty")
model = AutoModelForCausalLM.from_pretrained(args.model, trust_remote_code=True, device_map="auto")
moes = {index: layer.block_sparse_moe for index, layer in enumerate(model.get_decoder().layers) if layer.is_moe}

# The largest router logits are not the choices, since the router adds a bias. `chosen_experts` has the real ones.
counts = [torch.zeros(moe.num_experts) for moe in moes.values()]
for window in torch.tensor([ids], device=model.device).split(args.window, dim=1):
    with torch.no_grad():
        output = model(window, output_router_logits=True, logits_to_keep=1, use_cache=False)
    for count, chosen in zip(counts, output.chosen_experts, strict=True):
        count += chosen.flatten().bincount(minlength=len(count)).cpu()

loads = [count / count.mean() for count in counts]  # An even share is 1.
for index, load in zip(moes, loads, strict=True):
    print(f"layer {index}: expert {load.argmax()} has {load.max():.2f} even shares, and {(load == 0).sum()} are unused")

figure = Figure(figsize=(9, 2.5 + len(moes) / 16), layout="constrained")
axes = figure.subplots()
# The layers of a pruned model may have different numbers of experts.
table = torch.nn.utils.rnn.pad_sequence(loads, batch_first=True, padding_value=torch.nan)
cells = axes.pcolormesh(range(table.shape[1]), list(moes), table, vmin=0)
axes.set(title=f"Load on the routed experts, over {len(ids):,} tokens", xlabel="Expert", ylabel="Layer")
for axis in axes.xaxis, axes.yaxis:
    axis.set_major_locator(MaxNLocator(integer=True))
figure.colorbar(cells, label="Times an even share")
figure.savefig(args.plot, dpi=150)
