"""The vector instructions that the inner loops are written in, as LLVM code for the CPU that Numba targets.

One source serves three register widths: 16 lanes of float32 with AVX-512, 8 with AVX2, and 4 on anything else. The
Python here runs at compile time. A Python loop that calls an `Emitter` is thus unrolled in the machine code, and only
`Emitter.loop` and `Emitter.switch` branch at run time.
"""

from collections.abc import Callable, Mapping, Sequence

from .numba_internals import add_constant_bytes, compile_target, declare_function

# The `try` keeps transformers from demanding Numba's LLVM, which is optional.
try:
    from llvmlite.ir import FloatType, FunctionType, IntType, IRBuilder, Type, Value, VectorType, VoidType
except ImportError:
    raise

TARGET = compile_target()
FEATURES = {feature[1:] for feature in TARGET.features.split(",") if feature.startswith("+")}

AVX512_INTRINSICS = {
    "lookup_bytes": "avx512.pshuf.b.512",
    "byte_products": "avx512.pmaddubs.w.512",
    "pair_sums": "avx512.pmaddw.d.512",
}
AVX2_INTRINSICS = {
    "lookup_bytes": "avx2.pshuf.b",
    "byte_products": "avx2.pmadd.ub.sw",
    "pair_sums": "avx2.pmadd.wd",
}

if "avx512bw" in FEATURES:
    LANES = 16
elif "avx2" in FEATURES:
    LANES = 8
else:
    LANES = 4
REGISTER_BYTES = 4 * LANES
NUM_REGISTERS = 32 if LANES == 16 or not TARGET.triple.startswith("x86") else 16
CACHE_LINE = 64  # This is in bytes.
HAS_X86_INTRINSICS = LANES > 4
HAS_BF16_PAIRS = LANES == 16 and "avx512bf16" in FEATURES  # One instruction adds two bf16 products to each float.

# The levels of cache that a prefetch can fill. A line that is read once is dropped after its use.
L1 = 1
L2 = 2
READ_ONCE = 4

I1 = IntType(1)
I8 = IntType(8)
I16 = IntType(16)
I32 = IntType(32)
I64 = IntType(64)
F32 = FloatType()
# Each of these types fills one register.
F32_VECTOR = VectorType(F32, LANES)
I32_VECTOR = VectorType(I32, LANES)
I16_VECTOR = VectorType(I16, 2 * LANES)
I8_VECTOR = VectorType(I8, REGISTER_BYTES)

ZEROS = F32_VECTOR(None)
HIGH_HALF = -65536  # These are the bits of a float32 that bf16 keeps, as a signed integer.


def constant(vector_type: VectorType, value: float) -> Value:
    """Return a vector with one value in every lane."""
    return vector_type([value] * vector_type.count)


def interleave_order(half: int) -> list[int]:
    """Return the shuffle that zips the bytes of two registers, from the first (0) or second (1) half of each 16."""
    order = []
    for start in range(8 * half, REGISTER_BYTES, 16):
        for byte in range(start, start + 8):
            order += [byte, REGISTER_BYTES + byte]
    return order


class Emitter:
    """Emits instructions through an LLVM builder. Pointers are to bytes, and nothing is assumed to be aligned."""

    def __init__(self, builder: IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, result_type: Type, *arguments: Value) -> Value:
        """Call an LLVM intrinsic."""
        signature = FunctionType(result_type, [argument.type for argument in arguments])
        return self.builder.call(declare_function(self.builder.module, signature, name), arguments)

    # Memory

    def pointer(self, address: Value) -> Value:
        return self.builder.inttoptr(address, I8.as_pointer())

    def at(self, pointer: Value, index: Value | int, stride: int = 1) -> Value:
        """Return the pointer that lies `index * stride` bytes further on."""
        if isinstance(index, int):
            index = I64(index)
        return self.builder.gep(pointer, [self.builder.mul(index, I64(stride))])

    def load(self, value_type: Type, pointer: Value, offset: int = 0) -> Value:
        typed_pointer = self.builder.bitcast(self.at(pointer, offset), value_type.as_pointer())
        return self.builder.load(typed_pointer, align=1)

    def store(self, value: Value, pointer: Value, offset: int = 0) -> None:
        typed_pointer = self.builder.bitcast(self.at(pointer, offset), value.type.as_pointer())
        self.builder.store(value, typed_pointer, align=1)

    def broadcast(self, pointer: Value, offset: int = 0, lanes: int = LANES) -> Value:
        """Load one float into every lane."""
        vector = self.builder.insert_element(ZEROS, self.load(F32, pointer, offset), I32(0))
        return self.shuffle(vector, vector, [0] * lanes)

    def prefetch(self, pointer: Value, offset: int = 0, level: int = L1) -> None:
        """Ask for a cache line that will be read. Any address is allowed, since a prefetch never faults."""
        for_reading = I32(0)
        locality = I32(READ_ONCE - level)
        is_data = I32(1)
        self.call("llvm.prefetch.p0", VoidType(), self.at(pointer, offset), for_reading, locality, is_data)

    def fence(self) -> None:
        """Keep loads on their side of this point, at no cost. Left alone, LLVM hoists them until registers spill."""
        self.builder.asm(FunctionType(VoidType(), []), "", "~{memory}", [], side_effect=True)

    def constant_table(self, name: str, data: bytes) -> Value:
        """Return a pointer to read-only data, which is stored once for each name."""
        module = self.builder.module
        if name not in module.globals:
            add_constant_bytes(module, name, data).align = CACHE_LINE
        return self.builder.bitcast(module.globals[name], I8.as_pointer())

    # Moving lanes

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        """Pick lanes by their indices, which count on from the lanes of `first` through those of `second`."""
        return self.builder.shuffle_vector(first, second, VectorType(I32, len(order))(list(order)))

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        """Join vectors of one type, whose number is a power of two."""
        if len(vectors) == 1:
            return vectors[0]
        middle = len(vectors) // 2
        left = self.concatenate(vectors[:middle])
        right = self.concatenate(vectors[middle:])
        return self.shuffle(left, right, range(2 * left.type.count))

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square of LANES registers, by swapping ever smaller corners."""
        rows = list(rows)
        size = LANES // 2
        while size:
            upper_order = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
            lower_order = [index + size for index in upper_order]
            for row in range(LANES):
                if not row & size:
                    upper = rows[row]
                    lower = rows[row + size]
                    rows[row] = self.shuffle(upper, lower, upper_order)
                    rows[row + size] = self.shuffle(upper, lower, lower_order)
            size //= 2
        return rows

    def lookup_bytes(self, tables: Value, indices: Value) -> Value:
        """Let each byte of `indices`, which is below 16, pick from the 16 bytes of `tables` that lie level with it."""
        if HAS_X86_INTRINSICS:
            return self.x86("lookup_bytes", I8_VECTOR, tables, indices)
        # LLVM makes one instruction of this loop where there is one, such as Arm's `tbl`.
        picked = I8_VECTOR(None)
        for byte in range(REGISTER_BYTES):
            index = self.builder.add(self.builder.extract_element(indices, I32(byte)), I8(byte // 16 * 16))
            picked = self.builder.insert_element(picked, self.builder.extract_element(tables, index), I32(byte))
        return picked

    def lookup_i16(self, table: Value, indices: Value) -> Value:
        """Let the low five bits of each 16-bit index pick from the 32 entries of `table`. This needs AVX-512."""
        indices = self.builder.bitcast(indices, I16_VECTOR)
        return self.call("llvm.x86.avx512.permvar.hi.512", I16_VECTOR, table, indices)

    def unpack_bf16(self, pairs: Value) -> list[Value]:
        """Turn a register of bf16 values into two of floats: the even values, and the odd ones."""
        words = self.builder.bitcast(pairs, I32_VECTOR)
        even = self.builder.shl(words, constant(I32_VECTOR, 16))
        odd = self.builder.and_(words, constant(I32_VECTOR, HIGH_HALF))
        return [self.builder.bitcast(even, F32_VECTOR), self.builder.bitcast(odd, F32_VECTOR)]

    def pack_bf16(self, even: Value, odd: Value) -> Value:
        """Undo `unpack_bf16`, for floats that bf16 holds exactly."""
        even_bits = self.builder.bitcast(even, I32_VECTOR)
        odd_bits = self.builder.bitcast(odd, I32_VECTOR)
        low_halves = self.builder.lshr(even_bits, constant(I32_VECTOR, 16))
        return self.builder.bitcast(self.builder.or_(low_halves, odd_bits), F32_VECTOR)

    # Arithmetic

    def fma(self, a: Value, b: Value, total: Value) -> Value:
        """Return `a * b + total`."""
        return self.call(f"llvm.fmuladd.v{LANES}f32", F32_VECTOR, a, b, total)

    def pair_fma(self, a: Value, b: Value, total: Value) -> Value:
        """Add the products of both bf16 halves of each lane to `total`. This needs `HAS_BF16_PAIRS`."""
        # Later versions of LLVM take vectors of bfloat here, and upgrade a call with this signature.
        a = self.builder.bitcast(a, I32_VECTOR)
        b = self.builder.bitcast(b, I32_VECTOR)
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", F32_VECTOR, total, a, b)

    def sum_lanes(self, vector: Value) -> Value:
        while vector.type.count > 1:
            half = vector.type.count // 2
            low = self.shuffle(vector, vector, range(half))
            high = self.shuffle(vector, vector, range(half, 2 * half))
            vector = self.builder.fadd(low, high)
        return self.builder.extract_element(vector, I32(0))

    def byte_products(self, unsigned: Value, signed: Value) -> Value:
        """Multiply unsigned by signed bytes, and add each two adjacent products into 16 bits."""
        return self.x86("byte_products", I16_VECTOR, unsigned, signed)

    def pair_sums(self, values: Value, factor: int) -> Value:
        """Multiply 16-bit integers by a factor, and add each two adjacent products into 32 bits."""
        return self.x86("pair_sums", I32_VECTOR, values, constant(I16_VECTOR, factor))

    def x86(self, operation: str, result_type: Type, *operands: Value) -> Value:
        assert HAS_X86_INTRINSICS
        intrinsics = AVX512_INTRINSICS if LANES == 16 else AVX2_INTRINSICS
        return self.call(f"llvm.x86.{intrinsics[operation]}", result_type, *operands)

    # Control flow

    def loop(
        self, count: Value, initial: Sequence[Value], body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        """Emit a loop of `count` rounds, which must be at least one, and return the values that it ends with.

        `body(index, values)` returns the values for the next round. They stay in registers.
        """
        builder = self.builder
        entry_block = builder.block
        loop_block = builder.append_basic_block("loop")
        exit_block = builder.append_basic_block("done")
        builder.branch(loop_block)

        builder.position_at_end(loop_block)
        index = builder.phi(I64)
        carried = [builder.phi(value.type) for value in initial]
        results = body(index, list(carried))
        next_index = builder.add(index, I64(1))
        for phi, first, later in zip([index, *carried], [I64(0), *initial], [next_index, *results], strict=True):
            phi.add_incoming(first, entry_block)
            phi.add_incoming(later, builder.block)
        builder.cbranch(builder.icmp_signed("<", next_index, count), loop_block, exit_block)

        builder.position_at_end(exit_block)
        return results

    def switch(self, selector: Value, cases: Mapping[int, Callable[[], None]]) -> None:
        """Emit the code of every case, and a jump to the one whose key equals `selector` at run time."""
        builder = self.builder
        exit_block = builder.append_basic_block("chosen")
        jump = builder.switch(selector, exit_block)
        for key, emit_case in cases.items():
            block = builder.append_basic_block("case")
            jump.add_case(I64(key), block)
            builder.position_at_end(block)
            emit_case()
            builder.branch(exit_block)
        builder.position_at_end(exit_block)
