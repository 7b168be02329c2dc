"""The inner loops of the matrix products, written once for every format and vector width."""

import functools
from collections.abc import Callable
from typing import Any

from . import cpu_formats as formats
from . import cpu_runtime as runtime
from . import cpu_vectors as vectors

LANES, WIDTH, FLOATS, I64 = vectors.LANES, vectors.WIDTH, vectors.FLOATS, vectors.I64
STEP = formats.STEP
Code = vectors.Code
Value = vectors.Value
INT, VOID = runtime.types.int64, runtime.types.void

# Few tokens: weights are decoded in registers, from several rows at once to keep the memory bus full.
DOT_TOKENS = 4
DOT_ROWS = (0, 4, 3, 2, 2) if vectors.REGISTERS == 16 else (0, 4, 4, 4, 4)  # by the number of tokens
PREFETCH_BYTES = 1024

# Many tokens: weights are decoded into a block of floats, DEPTH columns at a time, and broadcast from there.
TILE_ROWS = 6 if vectors.REGISTERS == 16 else 12
PANEL = 2 * LANES  # tokens in a tile
DEPTH = 256
PITCH = DEPTH + 16  # floats between a block's rows, so that they fall in different cache sets
UNROLL = 4


def switch(code: Code, selector: Value, cases: dict[int, Callable[[], None]]) -> None:
    builder = code.builder
    done = builder.append_basic_block("chosen")
    table = builder.switch(selector, done)
    for key, emit in cases.items():
        table.add_case(I64(key), block := builder.append_basic_block("case"))
        builder.position_at_end(block)
        emit()
        builder.branch(done)
    builder.position_at_end(done)


def decode_step(code: Code, form: formats.Format, codes: Value, scales: Value, step: Value) -> list[Value]:
    return form.decode(code, code.at(codes, step, form.code_bytes), code.at(scales, step, form.scale_bytes))


@runtime.primitive(VOID, *[INT] * 10)
def dot_rows(
    code: Code,
    kind: Any,
    tokens: Any,
    codes: Any,
    scales: Any,
    steps: Any,
    gap: Any,
    last: Any,
    x: Any,
    every: Any,
    out: Any,
) -> None:
    """`out[row, token]` for DOT_ROWS rows that lie `gap` rows apart, none of them more than `last` rows on.

    `x` is `[steps, every, STEP]`, of which the first `tokens` are used.
    """
    builder = code.builder

    def emit(form: formats.Format, count: int) -> None:
        rows, chains = DOT_ROWS[count], 2 if count == 1 else 1  # separate sums hide the latency of each addition
        offsets = [code.call("llvm.smin.i64", I64, builder.mul(gap, I64(row)), last) for row in range(rows)]
        firsts = [builder.mul(offset, steps) for offset in offsets]
        row_codes = [code.at(code.pointer(codes), first, form.code_bytes) for first in firsts]
        row_scales = [code.at(code.pointer(scales), first, form.scale_bytes) for first in firsts]

        def body(step: Value, sums: list[Value]) -> list[Value]:
            sums, inputs = list(sums), code.at(code.pointer(x), builder.mul(step, every), 4 * STEP)
            for row in range(rows):
                code.fence()
                for line in range(0, form.code_bytes, 64):
                    code.prefetch(code.at(row_codes[row], step, form.code_bytes), line + PREFETCH_BYTES)
                for part, weights in enumerate(decode_step(code, form, row_codes[row], row_scales[row], step)):
                    for token in range(count):
                        values = code.load(FLOATS, inputs, 4 * STEP * token + WIDTH * part)
                        slot = (row * count + token) * chains + part % chains
                        sums[slot] = code.fma(weights, values, sums[slot])
            return sums

        sums = code.fold(steps, [FLOATS(None)] * (rows * count * chains), body)
        for slot in range(rows * count):
            vector = sums[slot] if chains == 1 else builder.fadd(sums[2 * slot], sums[2 * slot + 1])
            code.store(code.total(vector), code.pointer(out), 4 * slot)

    switch(
        code,
        builder.add(builder.mul(kind, I64(DOT_TOKENS)), tokens),
        {
            key * DOT_TOKENS + count: functools.partial(emit, form, count)
            for key, form in formats.FORMATS.items()
            for count in range(1, DOT_TOKENS + 1)
        },
    )


@runtime.primitive(VOID, *[INT] * 5)
def decode_row(code: Code, kind: Any, codes: Any, scales: Any, steps: Any, out: Any) -> None:
    def emit(form: formats.Format) -> None:
        def body(step: Value, _: list[Value]) -> list[Value]:
            for part, values in enumerate(decode_step(code, form, code.pointer(codes), code.pointer(scales), step)):
                code.store(values, code.at(code.pointer(out), step, 4 * STEP), WIDTH * part)
            return []

        code.fold(steps, [], body)

    switch(code, kind, {key: functools.partial(emit, form) for key, form in formats.FORMATS.items()})


@runtime.primitive(VOID, *[INT] * 5)
def multiply_tile(code: Code, registers: Any, block: Any, panel: Any, depth: Any, sums: Any) -> None:
    """`sums[TILE_ROWS, PANEL] += block[TILE_ROWS, depth] @ panel[depth, PANEL]`, for one or both halves of PANEL."""
    out = code.pointer(sums)

    def emit(count: int) -> None:
        offsets = [WIDTH * (2 * row + half) for row in range(TILE_ROWS) for half in range(count)]

        def body(index: Value, totals: list[Value]) -> list[Value]:
            totals = list(totals)
            weights, tokens = (
                code.at(code.pointer(block), index, 4 * UNROLL),
                code.at(code.pointer(panel), index, 2 * WIDTH * UNROLL),
            )
            for column in range(UNROLL):
                values = [code.load(FLOATS, tokens, WIDTH * (2 * column + half)) for half in range(count)]
                for row in range(TILE_ROWS):
                    weight = code.splat(code.load(vectors.F32, weights, 4 * (row * PITCH + column)))
                    for half in range(count):
                        totals[row * count + half] = code.fma(weight, values[half], totals[row * count + half])
            return totals

        for offset in offsets[::count]:
            code.prefetch(out, offset)
        totals = code.fold(code.builder.udiv(depth, I64(UNROLL)), [FLOATS(None)] * len(offsets), body)
        for total, offset in zip(totals, offsets, strict=True):
            code.store(code.builder.fadd(total, code.load(FLOATS, out, offset)), out, offset)

    switch(code, registers, {count: functools.partial(emit, count) for count in (1, 2)})
