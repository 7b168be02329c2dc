"""A running softmax for each lane of a panel.

A panel's sums are `[height, PANEL]`: the weighted values, then the weights' sum, and last the best score so far.
"""

from typing import Any

from . import cpu_math as math
from . import cpu_runtime as runtime
from . import cpu_tiles as tiles
from . import cpu_vectors as vectors

Code = vectors.Code
Value = vectors.Value
FLOATS, WORDS, WIDTH = vectors.FLOATS, vectors.WORDS, vectors.WIDTH
PANEL, floats, helper = tiles.PANEL, runtime.floats, runtime.helper
MASS, BEST = 2, 1  # rows, from the end
LINE, HALVES = 4 * PANEL, (0, WIDTH)  # in bytes


def load_line(code: Code, address: Value, kind: Any = FLOATS, offset: int = 0) -> list[Value]:
    return [code.load(kind, code.pointer(address), offset + half) for half in HALVES]


def store_line(code: Code, values: list[Value], address: Value) -> None:
    for value, half in zip(values, HALVES, strict=True):
        code.store(value, code.pointer(address), half)


def line_at(code: Code, start: Value, index: Value) -> Value:
    return code.builder.add(start, code.builder.mul(index, vectors.I64(LINE)))


@runtime.primitive(runtime.VOID)
def hide(code: Code, scores: Any, key: Any, is_real: Any, bounds: Any, best: Any) -> None:
    """Lower a key's scores to -inf for the rows that do not see it, and raise `best` to the others."""
    builder, hidden = code.builder, vectors.every(FLOATS, float("-inf"))
    place = builder.insert_element(WORDS(None), builder.trunc(key, vectors.I32), vectors.I32(0))
    place, kept, raised = code.shuffle(place, place, [0] * vectors.LANES), [], []
    limits = load_line(code, bounds, WORDS), load_line(code, bounds, WORDS, LINE)
    for score, top, low, high in zip(load_line(code, scores), load_line(code, best), *limits, strict=True):
        low = builder.select(builder.trunc(is_real, vectors.ir.IntType(1)), low, high)  # padding sees only itself
        seen = builder.and_(builder.icmp_signed(">=", place, low), builder.icmp_signed("<=", place, high))
        kept.append(builder.select(seen, score, hidden))
        raised.append(builder.select(builder.fcmp_ordered(">", kept[-1], top), kept[-1], top))
    store_line(code, kept, scores)
    store_line(code, raised, best)


def line_by_line(operation: str) -> Any:
    @runtime.primitive(runtime.VOID)
    def apply(code: Code, lines: Any, count: Any, operand: Any) -> None:
        operands = load_line(code, operand)

        def body(index: Value, _: list[Value]) -> list[Value]:
            line = line_at(code, lines, index)
            store_line(code, list(map(getattr(code.builder, operation), load_line(code, line), operands)), line)
            return []

        code.fold(count, [], body)

    return apply


subtract, multiply = line_by_line("fsub"), line_by_line("fmul")


@runtime.primitive(runtime.VOID)
def add_up(code: Code, lines: Any, count: Any, total: Any) -> None:
    def body(index: Value, sums: list[Value]) -> list[Value]:
        return list(map(code.builder.fadd, sums, load_line(code, line_at(code, lines, index))))

    store_line(code, code.fold(count, load_line(code, total), body), total)


@helper
def exponentiate(lines: int, count: int) -> None:
    values = floats(lines)
    for i in range(count * PANEL):
        values[i] = math.falling(values[i])


@helper
def start(sums: int, height: int) -> None:
    runtime.clear(sums, height * PANEL)
    for lane in range(PANEL):
        floats(sums)[(height - BEST) * PANEL + lane] = -3e38  # finite, so that differences from it are not NaN


@helper
def rebase(sums: int, height: int, top: int) -> None:
    """Make the sums relative to the scores `top`, which are at least their best."""
    best = sums + (height - BEST) * LINE
    subtract(best, 1, top)
    exponentiate(best, 1)
    multiply(sums, height - BEST, best)
    runtime.read(top, 0, PANEL, best)


@helper
def weigh(scores: int, first: int, count: int, bounds: int, real: int, sums: int, height: int, top: int) -> None:
    """Turn the scores of `count` keys into weights, and count them in the mass. `top` is a spare line."""
    runtime.read(sums, (height - BEST) * PANEL, PANEL, top)
    for key in range(count):
        hide(scores + key * LINE, first + key, real == 0 or runtime.octets(real)[first + key] != 0, bounds, top)
    rebase(sums, height, top)
    subtract(scores, count, top)
    exponentiate(scores, count)
    add_up(scores, count, sums + (height - MASS) * LINE)


@helper
def merge(sums: int, others: int, height: int, top: int) -> None:
    for lane in range(PANEL):
        at = (height - BEST) * PANEL + lane
        floats(top)[lane] = max(floats(sums)[at], floats(others)[at])
    rebase(sums, height, top)
    rebase(others, height, top)
    math.add_scaled(sums, math.ONE, others, (height - BEST) * PANEL)
