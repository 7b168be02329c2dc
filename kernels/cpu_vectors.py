"""The few vector primitives that the products are written in, as LLVM code for the CPU that Numba targets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

try:
    from llvmlite import ir
    from numba.core import cgutils, registry
except ImportError:  # the `try` keeps transformers from requiring Numba; backends.py reports its absence
    raise

Value = Any

CONTEXT = registry.cpu_target.target_context
TRIPLE, _, _features = CONTEXT.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
WIDTH = 4 * LANES  # bytes in a register
REGISTERS = 32 if LANES == 16 or not TRIPLE.startswith("x86") else 16
HAS_PAIRS = LANES == 16 and "avx512bf16" in FEATURES  # one instruction adds two bf16 products to each float
# x86's byte shuffle, and its sums of adjacent products: of unsigned with signed bytes, and of 16-bit integers.
X86 = {
    16: ("avx512.pshuf.b.512", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    8: ("avx2.pshuf.b", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
}.get(LANES)

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
Vector = ir.VectorType
FLOATS, WORDS, HALVES, BYTES = Vector(F32, LANES), Vector(I32, LANES), Vector(I16, 2 * LANES), Vector(I8, WIDTH)


def every(kind: Any, value: float) -> Value:
    return kind([value] * kind.count)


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

    def prefetch(self, pointer: Value, offset: int = 0, level: int = 1) -> None:
        """Into that level of cache. 4 stands for a line that is dropped after its use."""
        self.call("llvm.prefetch.p0", ir.VoidType(), self.at(pointer, offset), I32(0), I32(4 - level), I32(1))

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

    def splat(self, pointer: Value, offset: int = 0, lanes: int = LANES) -> Value:
        """A float from memory, in every lane."""
        vector = self.builder.insert_element(FLOATS(None), self.load(F32, pointer, offset), I32(0))
        return self.shuffle(vector, vector, [0] * lanes)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """A square of LANES registers, by swapping ever smaller corners."""
        rows, size = list(rows), LANES
        while size := size // 2:
            low = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
            for row in (row for row in range(LANES) if not row & size):
                pair = rows[row], rows[row + size]
                rows[row], rows[row + size] = self.shuffle(*pair, low), self.shuffle(*pair, [i + size for i in low])
        return rows

    def fma(self, a: Value, b: Value, total: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, total)

    def pair_fma(self, a: Value, b: Value, total: Value) -> Value:
        """`fma` of both bf16 halves of each lane. LLVM upgrades this signature to its later one."""
        operands = (self.builder.bitcast(x, WORDS) for x in (a, b))
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *operands)

    def total(self, vector: Value) -> Value:
        while (half := vector.type.count // 2) > 0:
            halves = (self.shuffle(vector, vector, range(start, start + half)) for start in (0, half))
            vector = self.builder.fadd(*halves)
        return self.builder.extract_element(vector, I32(0))

    def x86(self, operation: int, result: Any, *operands: Value) -> Value:
        assert X86
        return self.call(f"llvm.x86.{X86[operation]}", result, *operands)

    def byte_products(self, unsigned: Value, signed: Value) -> Value:
        return self.x86(1, HALVES, unsigned, signed)

    def pair_sums(self, halves: Value, factor: int) -> Value:
        return self.x86(2, WORDS, halves, every(HALVES, factor))

    def lookup(self, tables: Value, indices: Value) -> Value:
        """Each byte of `indices`, below 16, picks from the 16 bytes of `tables` that lie level with it."""
        if X86:
            return self.x86(0, BYTES, tables, indices)
        picked = BYTES(None)  # LLVM makes one instruction of this where there is one, such as Arm's `tbl`
        for byte in range(WIDTH):
            index = self.builder.add(self.builder.extract_element(indices, I32(byte)), I8(byte // 16 * 16))
            picked = self.builder.insert_element(picked, self.builder.extract_element(tables, index), I32(byte))
        return picked

    def widen(self, pairs: Value) -> list[Value]:
        """A register of bf16 values as two of floats: the even ones, and the odd ones."""
        words = self.builder.bitcast(pairs, WORDS)
        even, odd = self.builder.shl(words, every(WORDS, 16)), self.builder.and_(words, every(WORDS, -65536))
        return [self.builder.bitcast(even, FLOATS), self.builder.bitcast(odd, FLOATS)]

    def narrow(self, even: Value, odd: Value) -> Value:
        """The inverse of `widen`, for floats that bf16 holds exactly."""
        low, high = (self.builder.bitcast(x, WORDS) for x in (even, odd))
        return self.builder.bitcast(self.builder.or_(self.builder.lshr(low, every(WORDS, 16)), high), FLOATS)

    def lookup_halves(self, table: Value, indices: Value) -> Value:
        """The low five bits of each half lane pick from the 32 halves of `table`."""
        return self.call("llvm.x86.avx512.permvar.hi.512", HALVES, table, self.builder.bitcast(indices, HALVES))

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

    def switch(self, selector: Value, cases: Mapping[int, Callable[[], None]]) -> None:
        builder = self.builder
        done = builder.append_basic_block("chosen")
        table = builder.switch(selector, done)
        for key, emit in cases.items():
            table.add_case(I64(key), block := builder.append_basic_block("case"))
            builder.position_at_end(block)
            emit()
            builder.branch(done)
        builder.position_at_end(done)
