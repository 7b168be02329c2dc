"""The vocabulary as a Rust tokenizer, for libraries that read a `backend_tokenizer`. Our own ids never come from it."""

from collections.abc import Collection, Mapping

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from .splitting import word_splitter
from .vocabulary import bytes_to_token_string


def build_backend(
    ranks: Mapping[bytes, int], added_tokens: Mapping[str, int], special_ids: Collection[int]
) -> Tokenizer:
    """Return a byte-level BPE with tiktoken's ids. It does not make the cuts of `split_long_text`."""
    vocab = {bytes_to_token_string(token): rank for token, rank in ranks.items()}
    # tiktoken takes a word that is in the vocabulary whole, even if no chain of merges leads to it.
    backend = Tokenizer(models.BPE(vocab, generate_merges(vocab), ignore_merges=True))
    to_byte_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([word_splitter(), to_byte_alphabet])
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    backend.decoder = decoders.ByteLevel()

    # Each new token takes the next id, so they are added in the order of ours.
    in_order = sorted(added_tokens, key=added_tokens.__getitem__)
    backend.add_tokens(
        [AddedToken(token, normalized=False, special=added_tokens[token] in special_ids) for token in in_order]
    )
    return backend
