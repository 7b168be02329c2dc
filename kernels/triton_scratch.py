"""The scratch memory of K3.1's indexer, for its kernels and for the GPU's budget. This file needs no Triton."""

MAX_INDEX_SCORES = 1 << 26  # The indexer takes as many queries at a time as have this many scores.
SCORE_BYTES = 4
# A static step has room for the scores of caches up to some length. Each such limit takes a capture, so they are few.
FIRST_KEY_LIMIT = 1 << 16
KEY_LIMIT_GROWTH = 4


def key_limit_for(num_keys: int) -> int:
    limit = FIRST_KEY_LIMIT
    while limit < num_keys:
        limit *= KEY_LIMIT_GROWTH
    return limit


def index_score_bytes(num_queries: int, num_keys: int) -> int:
    """Return the most that the scores of a pass take, whether or not it is a static step."""
    return SCORE_BYTES * min(MAX_INDEX_SCORES, num_queries * key_limit_for(num_keys))
