"""`kimi-k3 compare`: how closely one model's predictions follow another's on the user's text."""

import argparse
import contextlib

from ..checkpoint.memory_report import format_table
from ..evaluation.comparison import Comparison, compare_models, count_targets, shared_vocab_size
from ..offload.budget import parse_size
from ..tokenization_kimi import TikTokenTokenizer
from .long_runs import load_for_batches, load_tokenizer, read_and_describe, try_loading
from .source import check_small_files, find_checkpoint, find_shards, read_config


def compare(args: argparse.Namespace) -> None:
    """Check all that can be checked before a shard is fetched, and then run both models over the file."""
    folders = find_checkpoint(args.a, args.revision_a), find_checkpoint(args.b, args.revision_b)
    for folder in folders:
        check_small_files(folder)
    tokenizer_a, tokenizer_b = map(load_tokenizer, folders)
    check_same_tokens(tokenizer_a, tokenizer_b, args)
    shared_vocab_size(*(read_config(folder).get_text_config().vocab_size for folder in folders))
    samples = read_and_describe(args.file, tokenizer_a, args.context)
    count_targets(samples)

    max_memory = None if args.max_memory is None else {"cpu": parse_size(args.max_memory["cpu"]) // 2}
    options = {"device": "cpu", "dtype": args.dtype, "max_memory": max_memory}
    downloads = find_shards(args.a, folders[0]), find_shards(args.b, folders[1])
    try:
        for download in downloads:
            try_loading(download, **options)
    except ValueError as error:
        if max_memory is not None and "max_memory" in str(error):
            raise ValueError(f"Each model gets half of --max-memory. {error}") from error
        raise
    for download in downloads:
        download.fetch()

    with (
        contextlib.closing(load_for_batches(folders[0], **options)) as model_a,
        contextlib.closing(load_for_batches(folders[1], **options)) as model_b,
    ):
        print(format_comparison(compare_models(model_a, model_b, samples, args.batch_tokens)))


def check_same_tokens(tokenizer_a: TikTokenTokenizer, tokenizer_b: TikTokenTokenizer, args: argparse.Namespace) -> None:
    """Raise unless each id stands for the same token in both, without which the figures would mean nothing."""
    vocab_a = tokenizer_a.get_vocab()
    vocab_b = tokenizer_b.get_vocab()
    if vocab_a != vocab_b:
        first_id = min(token_id for _, token_id in vocab_a.items() ^ vocab_b.items())
        raise ValueError(f"{args.a} and {args.b} have different tokenizers, which first disagree at the id {first_id}")


def format_comparison(result: Comparison) -> str:
    rows = {
        "Tokens": f"{result.num_tokens:,}",
        "Perplexity of A": f"{result.perplexity_a:,.2f}",
        "Perplexity of B": f"{result.perplexity_b:,.2f}",
        "KL divergence": f"{result.kl_divergence:.4g} nats a token",
        "Same top token": f"{result.top_token_agreement:.1%}",
    }
    return format_table(rows)
