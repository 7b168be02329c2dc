"""The few vector primitives that the products are written in, as LLVM code for the CPU that Numba targets."""

from collections.abc import Callable, Sequence
from typing import Any

try:
    from llvmlite import ir
    from numba.core import cgutils, registry
except ImportError:  # the `try` keeps transformers from requiring Numba; backends.py reports its absence
    raise

Value = Any

TRIPLE, _, _features = registry.cpu_target.target_context.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
WIDTH = 4 * LANES  # bytes in a register
REGISTERS = 32 if LANES == 16 or not TRIPLE.startswith("x86") else 16
BYTE_SHUFFLE = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b"}.get(LANES)

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS, BYTES = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.VectorType(I8, WIDTH)


def interleaving(half: int) -> list[int]:
    """The shuffle that zips two registers' bytes, from the first or second half of each 16."""
    return [start + 8 * half + byte + side for start in range(0, WIDTH, 16) for byte in range(8) for side in (0, WIDTH)]


class Code:
    """Emits instructions. Pointers are to bytes, and nothing is assumed to be aligned."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def pointer(self, address: Value) -> Value:
        return self.builder.inttoptr(address, I8.as_pointer())

    def at(self, pointer: Value, index: Value | int, stride: int = 1) -> Value:
        return self.builder.gep(
            pointer, [self.builder.mul(I64(index) if isinstance(index, int) else index, I64(stride))]
        )

    def load(self, kind: Any, pointer: Value, offset: int = 0) -> Value:
        return self.builder.load(self.builder.bitcast(self.at(pointer, offset), kind.as_pointer()), align=1)

    def store(self, value: Value, pointer: Value, offset: int = 0) -> None:
        self.builder.store(value, self.builder.bitcast(self.at(pointer, offset), value.type.as_pointer()), align=1)

    def prefetch(self, pointer: Value, offset: int = 0) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.at(pointer, offset), I32(0), I32(3), I32(1))

    def fence(self) -> None:
        """No instruction, but loads stay on their side of it: left alone, LLVM hoists them until registers spill."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def table(self, name: str, data: bytes) -> Value:
        module = self.builder.module
        if name not in module.globals:
            cgutils.global_constant(module, name, cgutils.make_bytearray(data)).align = 64
        return self.builder.bitcast(module.globals[name], I8.as_pointer())

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))

    def join(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        left, right = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return self.shuffle(left, right, range(2 * left.type.count))

    def splat(self, value: Value) -> Value:
        vector = self.builder.insert_element(FLOATS(None), value, I32(0))
        return self.shuffle(vector, vector, [0] * LANES)

    def fma(self, a: Value, b: Value, total: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, total)

    def total(self, vector: Value) -> Value:
        while (half := vector.type.count // 2) > 0:
            halves = (self.shuffle(vector, vector, range(start, start + half)) for start in (0, half))
            vector = self.builder.fadd(*halves)
        return self.builder.extract_element(vector, I32(0))

    def lookup(self, tables: Value, indices: Value) -> Value:
        """Each byte of `indices`, below 16, picks from the 16 bytes of `tables` that lie level with it."""
        if BYTE_SHUFFLE:
            return self.call(BYTE_SHUFFLE, BYTES, tables, indices)
        picked = BYTES(None)  # LLVM makes one instruction of this where there is one, such as Arm's `tbl`
        for byte in range(WIDTH):
            index = self.builder.add(self.builder.extract_element(indices, I32(byte)), I8(byte // 16 * 16))
            picked = self.builder.insert_element(picked, self.builder.extract_element(tables, index), I32(byte))
        return picked

    def widen(self, pairs: Value) -> list[Value]:
        """A register of bf16 values as two of floats: the even ones, and the odd ones."""
        words = self.builder.bitcast(pairs, WORDS)
        even, odd = self.builder.shl(words, WORDS([16] * LANES)), self.builder.and_(words, WORDS([-65536] * LANES))
        return [self.builder.bitcast(even, FLOATS), self.builder.bitcast(odd, FLOATS)]

    def fold(
        self, count: Value, start: Sequence[Value], body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        """A loop of one or more rounds, in which `body(index, values)` gives the next values."""
        builder = self.builder
        entry, loop, done = builder.block, builder.append_basic_block("loop"), builder.append_basic_block("done")
        builder.branch(loop)
        builder.position_at_end(loop)
        index, *carried = phis = [builder.phi(value.type) for value in (I64(0), *start)]
        results, following = body(index, carried), builder.add(index, I64(1))
        for phi, first, later in zip(phis, (I64(0), *start), (following, *results), strict=True):
            phi.add_incoming(first, entry)
            phi.add_incoming(later, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, count), loop, done)
        builder.position_at_end(done)
        return results
