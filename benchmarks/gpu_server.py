"""The part of gpu.py that times `kimi-k3 serve` over HTTP, with one stream and with many."""

import functools
import json

import torch
from ceilings import token_cost
from checkpoints import DEMO_TEXT_TOKENS, DEMO_VOCAB_SIZE, copy_demo_tokenizer, require_agreement
from gpu_setup import DEVICE, Setup, describe_bandwidth, print_result
from server_client import arrival_times, running_server, stream_together
from transformers import PreTrainedModel
from workload import Workload


@torch.no_grad()
def check_streams(setup: Setup, url: str, torch_model: PreTrainedModel) -> None:
    """Exit unless streams that run together agree with the torch back end.

    Each stream is forced to repeat a token of its own, and reports the log-probability that the model gave it.
    """
    steps = setup.sizes.checked_steps
    token_ids = torch.randint(DEMO_TEXT_TOKENS, (setup.sizes.streams, 1), generator=torch.Generator().manual_seed(0))
    requests = [
        {"prompt": [token_id], "max_tokens": steps, "logit_bias": {str(token_id): 100}, "temperature": 0}
        for [token_id] in token_ids.tolist()
    ]
    streams = stream_together(url, requests)
    choices = [[json.loads(chunk.json_text)["choices"][0] for chunk in chunks] for chunks in streams]
    actual = torch.tensor([[choice["logprobs"]["token_logprobs"][0] for choice in row] for row in choices])

    input_ids = token_ids.repeat(1, steps)
    logits = torch_model(input_ids.to(DEVICE)).logits.float().cpu()
    expected = logits[..., :DEMO_VOCAB_SIZE].log_softmax(-1).gather(-1, input_ids[..., None])[..., 0]
    # Log-probabilities have much in common even if they are wrong, so that is taken out.
    require_agreement("the streams' log-probabilities", actual - expected.mean(), expected - expected.mean())


def total_speed(url: str, num_streams: int, num_steps: int, seed: int) -> float:
    """Measure the tokens a second of all streams together, from the first token of any to the last."""
    streams = arrival_times(url, num_streams, num_steps + 1, seed)
    seconds = max(arrivals[-1] for arrivals in streams) - min(arrivals[0] for arrivals in streams)
    return num_streams * num_steps / seconds


def time_server(setup: Setup) -> None:
    copy_demo_tokenizer(setup.folder)
    options = ["--model", setup.folder, "--device", DEVICE, "--backend", "triton", "--prefix-memory", 0]
    with running_server(*options) as server:
        torch_model = setup.load("torch")
        check_streams(setup, server.url, torch_model)
        for num_streams in 1, setup.sizes.streams:
            speed = setup.median(functools.partial(total_speed, server.url, num_streams, setup.sizes.decode_steps))
            bytes_per_token = token_cost(torch_model, Workload(decode_steps=1, batch_size=num_streams)).bytes_read
            rate = describe_bandwidth(speed * bytes_per_token, setup.ceilings)
            print_result(f"The server, {num_streams} at once", f"{speed:,.1f} tokens/s", rate)
