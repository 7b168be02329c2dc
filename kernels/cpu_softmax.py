"""The running softmax of attention, for a panel of query rows at once.

Everything here is made of lines. A line is PANEL_TOKENS floats, which is two registers, with a lane for each query row.
The scores have a line for each key. The state of a panel is `height` lines:

    the weighted sums of the values, a line for each channel, filled up to whole tiles
    the sum of the weights
    the largest score so far, which all the weights are relative to
"""

from collections.abc import Callable

from .cpu_math import ONE, add_scaled, exp_neg_abs
from .cpu_runtime import VOID, Primitive, as_f32, as_u8, clear_floats, helper, jitable, primitive, read_floats, round_up
from .cpu_tiles import PANEL_TOKENS, TILE_ROWS
from .cpu_vectors import (
    F32_VECTOR,
    I1,
    I32,
    I32_VECTOR,
    I64,
    LANES,
    REGISTER_BYTES,
    Emitter,
    IRBuilder,
    Type,
    Value,
    constant,
)

LINE_BYTES = 4 * PANEL_TOKENS
REGISTER_OFFSETS = (0, REGISTER_BYTES)
# These two lines of a state are counted from its end.
WEIGHT_SUM_LINE = 2
MAX_SCORE_LINE = 1
LOWEST_SCORE = -3e38  # It is finite, so that differences from it are not NaN.


@jitable
def state_height(value_dim: int) -> int:
    return round_up(value_dim, TILE_ROWS) + 2


# Vector code for lines


def load_line(emit: Emitter, address: Value, vector_type: Type = F32_VECTOR, offset: int = 0) -> list[Value]:
    return [emit.load(vector_type, emit.pointer(address), offset + half) for half in REGISTER_OFFSETS]


def store_line(emit: Emitter, registers: list[Value], address: Value) -> None:
    for register, offset in zip(registers, REGISTER_OFFSETS, strict=True):
        emit.store(register, emit.pointer(address), offset)


def line_address(emit: Emitter, start: Value, index: Value) -> Value:
    return emit.builder.add(start, emit.builder.mul(index, I64(LINE_BYTES)))


@primitive(VOID)
def mask_scores(emit: Emitter, scores: Value, key: Value, is_token: Value, bounds: Value, max_scores: Value) -> None:
    """Set one key's scores to -inf for the rows that do not see it, and raise `max_scores` to the other scores.

    `bounds` is two lines of int32, with each row's first and last key. The last is the row's own position, and a key
    that is padding is seen only from there.
    """
    builder = emit.builder
    position = builder.insert_element(I32_VECTOR(None), builder.trunc(key, I32), I32(0))
    position = emit.shuffle(position, position, [0] * LANES)
    first_keys = load_line(emit, bounds, I32_VECTOR)
    last_keys = load_line(emit, bounds, I32_VECTOR, LINE_BYTES)
    halves = zip(load_line(emit, scores), load_line(emit, max_scores), first_keys, last_keys, strict=True)

    masked_scores = []
    new_max_scores = []
    for score, max_score, first_key, last_key in halves:
        first_key = builder.select(builder.trunc(is_token, I1), first_key, last_key)
        is_seen = builder.and_(
            builder.icmp_signed(">=", position, first_key), builder.icmp_signed("<=", position, last_key)
        )
        masked = builder.select(is_seen, score, constant(F32_VECTOR, float("-inf")))
        masked_scores.append(masked)
        new_max_scores.append(builder.select(builder.fcmp_ordered(">", masked, max_score), masked, max_score))
    store_line(emit, masked_scores, scores)
    store_line(emit, new_max_scores, max_scores)


def make_line_update(operation: Callable[[IRBuilder, Value, Value], Value]) -> Primitive:
    """Make the primitive that replaces each of `count` lines with `operation(line, operand)`."""

    @primitive(VOID)
    def update_lines(emit: Emitter, lines: Value, count: Value, operand: Value) -> None:
        operands = load_line(emit, operand)

        def update_line(index: Value, _: list[Value]) -> list[Value]:
            line = line_address(emit, lines, index)
            halves = zip(load_line(emit, line), operands, strict=True)
            store_line(emit, [operation(emit.builder, left, right) for left, right in halves], line)
            return []

        emit.loop(count, [], update_line)

    return update_lines


subtract_from_lines = make_line_update(IRBuilder.fsub)
multiply_lines = make_line_update(IRBuilder.fmul)


@primitive(VOID)
def sum_lines(emit: Emitter, lines: Value, count: Value, total: Value) -> None:
    """Add `count` lines to the line `total`."""

    def add_line(index: Value, sums: list[Value]) -> list[Value]:
        registers = load_line(emit, line_address(emit, lines, index))
        return [emit.builder.fadd(left, right) for left, right in zip(sums, registers, strict=True)]

    store_line(emit, emit.loop(count, load_line(emit, total), add_line), total)


@helper
def exponentiate_lines(lines: int, count: int) -> None:
    """Apply `exp` to lines in which no value is positive."""
    values = as_f32(lines)
    for i in range(count * PANEL_TOKENS):
        values[i] = exp_neg_abs(values[i])


# The state


@helper
def reset_state(state: int, height: int) -> None:
    clear_floats(state, height * PANEL_TOKENS)
    for lane in range(PANEL_TOKENS):
        as_f32(state)[(height - MAX_SCORE_LINE) * PANEL_TOKENS + lane] = LOWEST_SCORE


@helper
def rescale_state(state: int, height: int, new_max_scores: int) -> None:
    """Make the sums relative to the line `new_max_scores`, which is at least the state's own."""
    max_scores = state + (height - MAX_SCORE_LINE) * LINE_BYTES
    # That line holds the factors `exp(old - new)` until it gets its new values.
    subtract_from_lines(max_scores, 1, new_max_scores)
    exponentiate_lines(max_scores, 1)
    multiply_lines(state, height - MAX_SCORE_LINE, max_scores)
    read_floats(new_max_scores, 0, PANEL_TOKENS, max_scores)


@helper
def scores_to_weights(
    scores: int, first_key: int, count: int, bounds: int, key_mask: int, state: int, height: int, scratch: int
) -> None:
    """Turn the scores of `count` keys into weights, in place, and add these to the state's sum of weights."""
    max_scores = scratch
    read_floats(state, (height - MAX_SCORE_LINE) * PANEL_TOKENS, PANEL_TOKENS, max_scores)
    for index in range(count):
        line = scores + index * LINE_BYTES
        key = first_key + index
        is_token = key_mask == 0 or as_u8(key_mask)[key] != 0
        mask_scores(line, key, is_token, bounds, max_scores)
    rescale_state(state, height, max_scores)
    subtract_from_lines(scores, count, max_scores)
    exponentiate_lines(scores, count)
    sum_lines(scores, count, state + (height - WEIGHT_SUM_LINE) * LINE_BYTES)


@helper
def merge_states(state: int, other: int, height: int, scratch: int) -> None:
    """Add to `state` the state of the same rows over other keys."""
    max_scores = scratch
    for lane in range(PANEL_TOKENS):
        index = (height - MAX_SCORE_LINE) * PANEL_TOKENS + lane
        as_f32(max_scores)[lane] = max(as_f32(state)[index], as_f32(other)[index])
    rescale_state(state, height, max_scores)
    rescale_state(other, height, max_scores)
    add_scaled(state, ONE, other, (height - MAX_SCORE_LINE) * PANEL_TOKENS)
