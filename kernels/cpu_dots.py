"""The inner loop for a matrix times a few tokens, whose cost is that of reading the weights.

Weights are decoded in registers and used at once. Several rows are read at a time, to keep the memory bus full. Those
rows lie far apart, so that each is the start of one long stream: with four streams, the matrix is cut into quarters.

The activations are `[steps, tokens, step_words]`, as `arrange_steps` writes them. The sums are
`[tokens, MAX_DOT_ROWS]`.
"""

import functools

from .cpu_digits import digit_product
from .cpu_formats import STEP, Format, load_nibble_pairs, switch_on_format
from .cpu_runtime import VOID, primitive
from .cpu_vectors import (
    CACHE_LINE,
    F32,
    F32_VECTOR,
    FEATURES,
    HAS_X86_INTRINSICS,
    I64,
    L1,
    NUM_REGISTERS,
    READ_ONCE,
    REGISTER_BYTES,
    ZEROS,
    Emitter,
    Value,
)

# This gives the number of rows that are read at a time, by the number of tokens.
NUM_STREAMS = {1: 4, 2: 4, 3: 3, 4: 2} if NUM_REGISTERS == 16 else {1: 2, 2: 4, 3: 4, 4: 4, 5: 4}
MAX_DOT_TOKENS = max(NUM_STREAMS)
MAX_DOT_ROWS = 1536  # The sums of this many rows are held at a time.

# Prefetches run this far ahead. The distance for the codes is shared among the streams.
CODE_PREFETCH_BYTES = 4096
SCALE_PREFETCH_BYTES = 128
# Weights that are read once need not displace the interpreter from the caches. Only AMD streams as fast that way.
STREAM_LEVEL = READ_ONCE if "sse4a" in FEATURES else L1


class DotStep:
    """Emits the product of one step of one row with each of `tokens` tokens.

    A row's running sums are registers `[tokens, num_chains]`, whose lanes are added up at the row's end.
    """

    def __init__(self, emit: Emitter, fmt: Format, tokens: int) -> None:
        self.emit = emit
        self.fmt = fmt
        self.tokens = tokens
        self.nibbles = fmt.nibbles if HAS_X86_INTRINSICS else None
        # A lone token gets two chains of sums, which hides the latency of each addition.
        self.num_chains = 2 if tokens == 1 and self.nibbles is None else 1

    def prefetch(self, codes: Value, scales: Value) -> None:
        distance = CODE_PREFETCH_BYTES // NUM_STREAMS[self.tokens]
        level = STREAM_LEVEL if self.tokens < 3 else L1
        for offset in range(0, self.fmt.step_code_bytes, CACHE_LINE):
            self.emit.prefetch(codes, offset + distance, level)
        if self.fmt.group_size:
            self.emit.prefetch(scales, SCALE_PREFETCH_BYTES)

    def accumulate(self, codes: Value, scales: Value, x: Value, totals: list[Value]) -> list[Value]:
        """Return the row's sums after the step whose weights and activations lie at these pointers."""
        emit = self.emit
        emit.fence()
        self.prefetch(codes, scales)
        if self.nibbles is None:
            return self.add_products(self.fmt.load_weights(emit, codes, scales), x, totals)

        # The columns in a lane share their scale, so one multiplication scales the whole step.
        if self.fmt.is_paired:
            products = self.add_products(load_nibble_pairs(emit, self.nibbles, codes), x, [ZEROS] * self.tokens)
        else:
            weights = self.nibbles.to_bytes(emit, codes)
            products = [digit_product(emit, weights, emit.at(x, token, 4 * STEP)) for token in range(self.tokens)]
        lane_scales = self.nibbles.lane_scales(emit, scales)
        return [emit.fma(product, lane_scales, total) for product, total in zip(products, totals, strict=True)]

    def add_products(self, weight_registers: list[Value], x: Value, totals: list[Value]) -> list[Value]:
        fma = self.emit.pair_fma if self.fmt.is_paired else self.emit.fma
        totals = list(totals)
        for index, weights in enumerate(weight_registers):
            for token in range(self.tokens):
                values = self.emit.load(F32_VECTOR, x, 4 * self.fmt.step_words * token + REGISTER_BYTES * index)
                slot = token * self.num_chains + index % self.num_chains
                totals[slot] = fma(weights, values, totals[slot])
        return totals

    def finish(self, totals: list[Value], token: int, row_scales: Value) -> Value:
        """Reduce a row's sums for one token to a float."""
        builder = self.emit.builder
        chains = totals[token * self.num_chains : (token + 1) * self.num_chains]
        total = self.emit.sum_lanes(functools.reduce(builder.fadd, chains))
        if self.fmt.has_row_scale:
            total = builder.fmul(total, self.emit.load(F32, row_scales))
        return total


@primitive(VOID)
def dot_rows(
    emit: Emitter,
    format_id: Value,
    tokens: Value,
    codes: Value,
    code_pitch: Value,
    scales: Value,
    scale_pitch: Value,
    height: Value,
    steps: Value,
    x: Value,
    x_tokens: Value,
    sums: Value,
) -> None:
    """Multiply `height` rows by the first `tokens` of `x [steps, x_tokens, step_words]`. Pitches are in bytes.

    If the streams do not divide `height`, the last row is repeated, and its sums land beyond `height`.
    """
    builder = emit.builder

    def emit_case(fmt: Format, num_tokens: int) -> None:
        dot_step = DotStep(emit, fmt, num_tokens)
        num_streams = NUM_STREAMS[num_tokens]
        sums_per_row = num_tokens * dot_step.num_chains
        stream_rows = builder.udiv(builder.add(height, I64(num_streams - 1)), I64(num_streams))

        def of_stream(totals: list[Value], stream: int) -> list[Value]:
            return totals[stream * sums_per_row : (stream + 1) * sums_per_row]

        def multiply_rows(index: Value, _: list[Value]) -> list[Value]:
            rows = [builder.add(index, builder.mul(stream_rows, I64(stream))) for stream in range(num_streams)]
            read_rows = [emit.call("llvm.smin.i64", I64, row, builder.sub(height, I64(1))) for row in rows]
            row_codes = [emit.at(emit.pointer(codes), builder.mul(row, code_pitch)) for row in read_rows]
            row_scales = [emit.at(emit.pointer(scales), builder.mul(row, scale_pitch)) for row in read_rows]

            def add_step(step: Value, totals: list[Value]) -> list[Value]:
                step_x = emit.at(emit.pointer(x), builder.mul(step, x_tokens), 4 * fmt.step_words)
                results = []
                for stream in range(num_streams):
                    step_codes, step_scales = fmt.locate_step(emit, row_codes[stream], row_scales[stream], step)
                    results += dot_step.accumulate(step_codes, step_scales, step_x, of_stream(totals, stream))
                return results

            totals = emit.loop(steps, [ZEROS] * (num_streams * sums_per_row), add_step)
            for stream, row in enumerate(rows):
                for token in range(num_tokens):
                    total = dot_step.finish(of_stream(totals, stream), token, row_scales[stream])
                    emit.store(total, emit.at(emit.pointer(sums), row, 4), 4 * MAX_DOT_ROWS * token)
            return []

        emit.loop(stream_rows, [], multiply_rows)

    switch_on_format(emit, format_id, tokens, range(1, MAX_DOT_TOKENS + 1), emit_case)
