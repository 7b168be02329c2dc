"""Putting activations in the layouts that the inner loops read.

Each step of a token's floats is shuffled into the order in which the weights' format decodes, and then packed into
bf16 pairs or split into digits if that format asks for it. For a tile product, the tokens are then transposed into
panels.
"""

from .cpu_digits import split_into_digits, uses_digits
from .cpu_formats import LANE_ORDER, PAIRED_LANE_ORDER, STEP, Format, switch_on_format
from .cpu_runtime import VOID, helper, primitive
from .cpu_vectors import F32, F32_VECTOR, HAS_X86_INTRINSICS, LANES, REGISTER_BYTES, Emitter, Value, VectorType


@primitive(VOID)
def arrange_steps(
    emit: Emitter, format_id: Value, for_dots: Value, source: Value, steps: Value, target: Value, stride: Value
) -> None:
    """Arrange some steps of one token's floats, and store them `stride` steps apart. This can work in place.

    `for_dots` is 1 if `dot_rows` will read them, and 0 if a tile product will.
    """

    def emit_case(fmt: Format, is_for_dots: int) -> None:
        order = fmt.order
        if is_for_dots and fmt.nibbles is not None and HAS_X86_INTRINSICS:
            order = PAIRED_LANE_ORDER if fmt.is_paired else LANE_ORDER

        def arrange_step(step: Value, _: list[Value]) -> list[Value]:
            values = emit.load(VectorType(F32, STEP), emit.at(emit.pointer(source), step, 4 * STEP))
            registers = [emit.shuffle(values, values, columns) for columns in order.reshape(8, LANES).tolist()]
            registers = fmt.pack_if_paired(emit, registers)
            out = emit.at(emit.pointer(target), emit.builder.mul(step, stride), 4 * fmt.step_words)
            if is_for_dots and uses_digits(fmt):
                assert fmt.nibbles is not None
                registers = split_into_digits(emit, fmt.nibbles, registers)
            for index, register in enumerate(registers):
                emit.store(register, out, REGISTER_BYTES * index)
            return []

        emit.loop(steps, [], arrange_step)

    switch_on_format(emit, format_id, for_dots, range(2), emit_case)


@primitive(VOID)
def transpose_square(emit: Emitter, source: Value, source_pitch: Value, target: Value, target_pitch: Value) -> None:
    """Transpose LANES by LANES floats. Pitches are in floats."""
    rows = [emit.load(F32_VECTOR, emit.at(emit.pointer(source), source_pitch, 4 * row)) for row in range(LANES)]
    for row, values in enumerate(emit.transpose(rows)):
        emit.store(values, emit.at(emit.pointer(target), target_pitch, 4 * row))


@helper
def transpose(source: int, source_pitch: int, height: int, width: int, target: int, target_pitch: int) -> None:
    """Transpose `[height, width]` floats. It works in whole squares, so it rounds both sizes up to LANES."""
    for top in range(0, height, LANES):
        for left in range(0, width, LANES):
            source_square = source + 4 * (top * source_pitch + left)
            target_square = target + 4 * (left * target_pitch + top)
            transpose_square(source_square, source_pitch, target_square, target_pitch)
