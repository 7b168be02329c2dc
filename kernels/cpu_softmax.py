"""The running softmax of attention, for a panel of query rows at once.

Everything here is made of lines. A line is PANEL_TOKENS floats, which is two registers, with a lane for each query row.
The scores have a line for each key. The state of a panel is `height` lines:

    the weighted sums of the values, a line for each channel, filled up to whole tiles
    the sum of the weights
    the largest score so far, which all the weights are relative to
"""

from collections.abc import Callable

from .cpu_math import ONE, add_scaled, exp_neg_abs
from .cpu_runtime import VOID, Primitive, as_f32, clear_floats, helper, jitable, primitive, read_floats, round_up
from .cpu_tiles import PANEL_TOKENS, TILE_ROWS
from .cpu_vectors import (
    F32_VECTOR,
    HIGH_HALF,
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
def mask_scores(emit: Emitter, scores: Value, key: Value, is_token: Value, bounds: Value) -> None:
    """Set one key's scores to -inf for the rows that do not see it.

    `bounds` is two lines of int32, with each row's first and last key. The last is the row's own position, and a key
    that is padding is seen only from there.
    """
    builder = emit.builder
    position = builder.insert_element(I32_VECTOR(None), builder.trunc(key, I32), I32(0))
    position = emit.shuffle(position, position, [0] * LANES)
    first_keys = load_line(emit, bounds, I32_VECTOR)
    last_keys = load_line(emit, bounds, I32_VECTOR, LINE_BYTES)

    masked_scores = []
    for score, first_key, last_key in zip(load_line(emit, scores), first_keys, last_keys, strict=True):
        first_key = builder.select(builder.trunc(is_token, I1), first_key, last_key)
        is_seen = builder.and_(
            builder.icmp_signed(">=", position, first_key), builder.icmp_signed("<=", position, last_key)
        )
        masked_scores.append(builder.select(is_seen, score, constant(F32_VECTOR, float("-inf"))))
    store_line(emit, masked_scores, scores)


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


def make_line_reduction(operation: Callable[[IRBuilder, Value, Value], Value]) -> Primitive:
    """Make the primitive that replaces the line `result` with `operation(line, result)`, for each of `count` lines."""

    @primitive(VOID)
    def reduce_lines(emit: Emitter, lines: Value, count: Value, result: Value) -> None:
        def take_line(index: Value, results: list[Value]) -> list[Value]:
            registers = load_line(emit, line_address(emit, lines, index))
            return [operation(emit.builder, left, right) for left, right in zip(registers, results, strict=True)]

        store_line(emit, emit.loop(count, load_line(emit, result), take_line), result)

    return reduce_lines


def larger_of(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


subtract_from_lines = make_line_update(IRBuilder.fsub)
multiply_lines = make_line_update(IRBuilder.fmul)
sum_lines = make_line_reduction(IRBuilder.fadd)
max_of_lines = make_line_reduction(larger_of)


@primitive(VOID)
def pair_lines(emit: Emitter, lines: Value, num_pairs: Value) -> None:
    """Round each two lines of weights to bf16, and join them into one line of pairs, in place."""
    builder = emit.builder

    def rounded(weights: Value) -> Value:
        # Carrying into the sign would turn NaN into zero, but the sum of the weights has it by now.
        bits = builder.add(weights, constant(I32_VECTOR, 1 << 15))
        return builder.and_(bits, constant(I32_VECTOR, HIGH_HALF))

    def pair_line(index: Value, _: list[Value]) -> list[Value]:
        source = line_address(emit, lines, builder.add(index, index))
        halves = zip(load_line(emit, source, I32_VECTOR), load_line(emit, source, I32_VECTOR, LINE_BYTES), strict=True)
        pairs = [emit.pack_bf16(rounded(even), rounded(odd)) for even, odd in halves]
        store_line(emit, pairs, line_address(emit, lines, index))
        return []

    emit.loop(num_pairs, [], pair_line)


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
def raise_max_scores(state: int, height: int, scores: int, count: int, factors: int) -> None:
    """Raise the state's largest scores to cover `count` more lines. Its sums must then be multiplied by `factors`."""
    max_scores = state + (height - MAX_SCORE_LINE) * LINE_BYTES
    read_floats(max_scores, 0, PANEL_TOKENS, factors)
    max_of_lines(scores, count, max_scores)
    subtract_from_lines(factors, 1, max_scores)
    exponentiate_lines(factors, 1)


@helper
def scores_to_weights(scores: int, count: int, state: int, height: int, factors: int) -> None:
    """Turn the scores of `count` keys into weights, in place, and add these to the state's sum of weights.

    The weighted sums of the values have yet to be multiplied by the line that this writes to `factors`.
    """
    raise_max_scores(state, height, scores, count, factors)
    subtract_from_lines(scores, count, state + (height - MAX_SCORE_LINE) * LINE_BYTES)
    exponentiate_lines(scores, count)
    weight_sums = state + (height - WEIGHT_SUM_LINE) * LINE_BYTES
    multiply_lines(weight_sums, 1, factors)
    sum_lines(scores, count, weight_sums)


@helper
def merge_states(state: int, other: int, height: int, scratch: int) -> None:
    """Add to `state` the state of the same rows over other keys."""
    num_sums = height - MAX_SCORE_LINE
    for own, opposite in (state, other), (other, state):
        raise_max_scores(own, height, opposite + num_sums * LINE_BYTES, 1, scratch)
        multiply_lines(own, num_sums, scratch)
    add_scaled(state, ONE, other, num_sums * PANEL_TOKENS)
