"""The inner loops of the matrix products, written once for every format and vector width."""

import functools
from collections.abc import Callable
from typing import Any

from . import cpu_digits as digits
from . import cpu_formats as formats
from . import cpu_runtime as runtime
from . import cpu_vectors as vectors

LANES, WIDTH, FLOATS, I64 = vectors.LANES, vectors.WIDTH, vectors.FLOATS, vectors.I64
Format = formats.Format
Code = vectors.Code
Value = vectors.Value
STEP, VOID = formats.STEP, runtime.VOID

# Few tokens: weights are decoded in registers, from several rows at once to keep the memory bus full.
DOT_ROWS = (0, 4, 4, 3, 2) if vectors.REGISTERS == 16 else (0, 2, 4, 4, 4, 4)  # by the number of tokens
DOT_TOKENS = len(DOT_ROWS) - 1
FEW_ROWS = 1536  # of a matrix, whose sums are held at a time
PREFETCH_BYTES = 4096  # for all the rows together
# Weights that are read once need not displace the interpreter from the caches. Only AMD streams as fast that way.
STREAM_LEVEL = 4 if "sse4a" in vectors.FEATURES else 1

# Many tokens: weights are decoded into a block of floats, DEPTH columns at a time, and broadcast from there.
TILE_ROWS = 6 if vectors.REGISTERS == 16 else 12
BLOCK_ROWS = 16 * TILE_ROWS
PANEL = 2 * LANES  # tokens in a tile
DEPTH = 256
PITCH = DEPTH + 16  # floats between a block's rows, so that they fall in different cache sets
UNROLL = 4
FETCHES = -(-4 * UNROLL * TILE_ROWS // 64)  # prefetches in a round of a tile, enough to keep up with float32


def for_each_shape(code: Code, kind: Value, tokens: Value, counts: range, emit: Callable[[Format, int], None]) -> None:
    cases = {
        index * counts.stop + count: functools.partial(emit, form, count)
        for index, form in enumerate(formats.FORMATS)
        for count in counts
    }
    code.switch(code.builder.add(code.builder.mul(kind, I64(counts.stop)), tokens), cases)


@runtime.primitive(VOID)
def arrange(code: Code, kind: Any, few: Any, source: Any, steps: Any, target: Any, gap: Any) -> None:
    """Put steps of a token's floats `gap` steps apart, as the format's loops read them. `few` is 1 or 0."""

    def emit(form: Format, is_few: int) -> None:
        nibbles, order = digits.nibbles_of(form) if is_few else None, form.order
        if is_few and form.nibbles and vectors.X86:
            order = formats.NIBBLE_PAIRS if form.paired else formats.BY_LANE

        def body(step: Value, _: list[Value]) -> list[Value]:
            values = code.load(vectors.Vector(vectors.F32, STEP), code.at(code.pointer(source), step, 4 * STEP))
            registers = form.in_lanes(code, [code.shuffle(values, values, x) for x in order.reshape(8, -1).tolist()])
            out = code.at(code.pointer(target), code.builder.mul(step, gap), 4 * form.words)
            for index, register in enumerate(digits.split(code, nibbles, registers) if nibbles else registers):
                code.store(register, out, WIDTH * index)
            return []

        code.fold(steps, [], body)

    for_each_shape(code, kind, few, range(2), emit)


@runtime.primitive(VOID)
def transpose(code: Code, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> None:
    """A square of LANES by LANES floats. Pitches are in floats."""
    rows = [code.load(FLOATS, code.at(code.pointer(source), source_pitch, 4 * row)) for row in range(LANES)]
    for row, values in enumerate(code.transpose(rows)):
        code.store(values, code.at(code.pointer(target), target_pitch, 4 * row))


@runtime.primitive(VOID)
def dot_rows(
    code: Code, kind: Any, tokens: Any, codes: Any, code_row: Any, scales: Any, scale_row: Any, height: Any,
    steps: Any, x: Any, gap: Any, sums: Any,
) -> None:  # fmt: skip
    """`sums[token, FEW_ROWS]`, for the first `tokens` of `x[steps, gap, words]`.

    The rows that are read together lie far apart, so that each is one long stream.
    """
    builder = code.builder

    def emit(form: Format, count: int) -> None:
        streams, nibbles = DOT_ROWS[count], form.nibbles if vectors.X86 else None
        fma = code.pair_fma if form.paired else code.fma
        chains = 2 if count == 1 and not nibbles else 1  # separate sums hide the latency of each addition
        length = builder.udiv(builder.add(height, I64(streams - 1)), I64(streams))

        def add_step(at: tuple[Value, Value], inputs: Value, totals: list[Value]) -> list[Value]:
            code.fence()
            for line in range(0, form.code_bytes, 64):
                code.prefetch(at[0], line + PREFETCH_BYTES // streams, STREAM_LEVEL if count < 3 else 1)
            if form.group:
                code.prefetch(at[1], 128)
            if not nibbles:
                return add_products(form.weights(code, *at), inputs, totals)
            if form.paired:
                products = add_products(formats.nibble_pairs(code, nibbles, at[0]), inputs, [FLOATS(None)] * count)
            else:
                codes = nibbles.to_bytes(code, at[0])
                products = [digits.product(code, codes, code.at(inputs, token, 4 * STEP)) for token in range(count)]
            scale = nibbles.lane_scales(code, at[1])
            return [code.fma(product, scale, total) for product, total in zip(products, totals, strict=True)]

        def add_products(registers: list[Value], inputs: Value, totals: list[Value]) -> list[Value]:
            for part, weights in enumerate(registers):
                for token in range(count):
                    values = code.load(FLOATS, inputs, 4 * form.words * token + WIDTH * part)
                    totals[token + part % chains] = fma(weights, values, totals[token + part % chains])
            return totals

        def add_rows(top: Value, _: list[Value]) -> list[Value]:
            rows, each = [builder.add(top, builder.mul(length, I64(i))) for i in range(streams)], count * chains
            real = [code.call("llvm.smin.i64", I64, row, builder.sub(height, I64(1))) for row in rows]
            row_codes = [code.at(code.pointer(codes), builder.mul(row, code_row)) for row in real]
            row_scales = [code.at(code.pointer(scales), builder.mul(row, scale_row)) for row in real]

            def body(step: Value, totals: list[Value]) -> list[Value]:
                inputs, results = code.at(code.pointer(x), builder.mul(step, gap), 4 * form.words), []
                for i in range(streams):
                    at = form.step_at(code, row_codes[i], row_scales[i], step)
                    results += add_step(at, inputs, totals[i * each : (i + 1) * each])
                return results

            totals = code.fold(steps, [FLOATS(None)] * (streams * each), body)
            for i, row in enumerate(rows):
                for token in range(count):
                    total = code.total(functools.reduce(builder.fadd, totals[i * each + token :][:chains]))
                    if form.has_row_scale:
                        total = builder.fmul(total, code.load(vectors.F32, row_scales[i]))
                    code.store(total, code.at(code.pointer(sums), row, 4), 4 * FEW_ROWS * token)
            return []

        code.fold(length, [], add_rows)

    for_each_shape(code, kind, tokens, range(1, DOT_TOKENS + 1), emit)


@runtime.primitive(VOID)
def decode_row(code: Code, kind: Any, codes: Any, scales: Any, first_step: Any, steps: Any, out: Any) -> None:
    """As floats, or as pairs whose factors, one for each group or for all, lie DEPTH words further on."""

    def emit(form: Format) -> None:
        row_scale = code.splat(code.pointer(scales)) if form.has_row_scale else None
        factors = code.at(code.pointer(out), DEPTH, 4)
        if form.paired:
            code.store(row_scale or vectors.every(FLOATS, 1), factors)

        def body(index: Value, _: list[Value]) -> list[Value]:
            at = form.step_at(code, code.pointer(codes), code.pointer(scales), code.builder.add(first_step, index))
            for part, values in enumerate(form.weights(code, *at)):
                values = values if row_scale is None or form.paired else code.builder.fmul(values, row_scale)
                code.store(values, code.at(code.pointer(out), index, 4 * form.words), WIDTH * part)
            if form.paired and form.has_group_scales:
                size = 4 * STEP // form.group
                code.store(code.load(vectors.Vector(vectors.I8, size), at[1]), code.at(factors, index, size))
            return []

        code.fold(steps, [], body)

    code.switch(kind, {index: functools.partial(emit, form) for index, form in enumerate(formats.FORMATS)})


def tile_product(row_pitch: int, column_pitch: int, paired: bool = False) -> Any:
    @runtime.primitive(VOID)
    def multiply(
        code: Code, tokens: Any, block: Any, panel: Any, depth: Any, sums: Any, ahead: Any, pace: Any, factors: Any
    ) -> None:
        """`sums[TILE_ROWS, PANEL] += block[TILE_ROWS, depth] @ panel[depth, PANEL]`, or the half that holds `tokens`.

        Meanwhile it fetches memory from `ahead` on, `pace` bytes apart. In one burst that would stall the products.
        Pairs are summed with a factor for each row.
        """
        builder, out, fma = code.builder, code.pointer(sums), code.pair_fma if paired else code.fma

        def emit(halves: int) -> None:
            offsets = [WIDTH * (2 * row + half) for row in range(TILE_ROWS) for half in range(halves)]
            chains = 2 if len(offsets) < 8 else 1

            def body(index: Value, totals: list[Value]) -> list[Value]:
                totals = list(totals)
                weights = code.at(code.pointer(block), index, 4 * UNROLL * column_pitch)
                inputs = code.at(code.pointer(panel), index, 2 * WIDTH * UNROLL)
                fetched = code.at(code.pointer(ahead), builder.mul(index, pace), FETCHES)
                for fetch in range(FETCHES):
                    code.prefetch(code.at(fetched, pace, fetch), level=2)
                for column in range(UNROLL):
                    code.fence()
                    values = [code.load(FLOATS, inputs, WIDTH * (2 * column + half)) for half in range(halves)]
                    for row in range(TILE_ROWS):
                        weight = code.splat(weights, 4 * (row * row_pitch + column * column_pitch))
                        for half in range(halves):
                            slot = (row * halves + half) * chains + column % chains
                            totals[slot] = fma(weight, values[half], totals[slot])
                return totals

            for offset in offsets[::halves]:
                code.prefetch(out, offset)
            totals = code.fold(builder.udiv(depth, I64(UNROLL)), [FLOATS(None)] * (len(offsets) * chains), body)
            for index, offset in enumerate(offsets):
                total = functools.reduce(builder.fadd, totals[index * chains : (index + 1) * chains])
                if paired:
                    total = builder.fmul(total, code.splat(code.pointer(factors), 4 * (index // halves) * row_pitch))
                code.store(builder.fadd(total, code.load(FLOATS, out, offset)), out, offset)

        is_wide = builder.zext(builder.icmp_signed(">", tokens, I64(LANES)), I64)
        code.switch(is_wide, {0: functools.partial(emit, 1), 1: functools.partial(emit, 2)})

    return multiply


multiply_tile, multiply_transposed_tile = tile_product(PITCH, 1), tile_product(1, PITCH)
multiply_paired_tile = tile_product(PITCH, 1, paired=vectors.HAS_PAIRS)
