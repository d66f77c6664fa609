"""SIMD intrinsics on float32 vectors, which stay in registers where numba's short loops would go through memory.

A `width` must be a compile-time constant, and nothing checks bounds. Each intrinsic takes numba's typing context and
the types of its operands, and returns a signature and a function that emits LLVM IR.

numba's cache does not detect a change to this file: delete the cache after editing it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model


class Vector(types.Type):
    """The numba type of `width` float32 values."""

    def __init__(self, width: int) -> None:
        super().__init__(f"Vector({width})")
        self.width = width
        # LLVM splits a vector into scalars unless its width is a power of two.
        self.llvm_type = ir.VectorType(ir.FloatType(), 1 << (width - 1).bit_length())


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, width: Any) -> Any:
    """Broadcast `value` to a vector of `width` lanes."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        llvm_type = signature.return_type.llvm_type
        index_type = ir.IntType(32)
        first_lane = builder.insert_element(llvm_type(None), operands[0], index_type(0))
        return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(index_type, llvm_type.count)(None))

    return Vector(width.literal_value)(types.float32, width), emit_ir


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, width: Any) -> Any:
    """Load `width` contiguous values, starting at `array[index]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        vector = signature.return_type
        values = builder.load(_get_pointer(context, builder, signature, operands, vector), align=4)
        return _resize_vector(builder, values, vector.llvm_type.count)

    return Vector(width.literal_value)(array, types.UniTuple(types.intp, array.ndim), width), emit_ir


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` contiguously, starting at `array[index]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        values = _resize_vector(builder, operands[2], vector.width)
        builder.store(values, _get_pointer(context, builder, signature, operands, vector), align=4)

    return types.none(array, types.UniTuple(types.intp, array.ndim), vector), emit_ir


@intrinsic
def multiply_add(_: Any, total: Any, left: Any, right: Any) -> Any:
    """Compute `total + left * right`, which LLVM may fuse into one instruction."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.fadd(operands[0], builder.fmul(*operands[1:], flags=["contract"]), flags=["contract"])

    return total(total, total, total), emit_ir


@intrinsic
def where_positive(_: Any, condition: Any, vector: Any) -> Any:
    """Return `vector` where `condition` is positive, and zero elsewhere. As in torch's ReLU, NaN counts as positive."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        zeros = vector.llvm_type(None)
        return builder.select(builder.fcmp_unordered(">", operands[0], zeros), operands[1], zeros)

    return vector(vector, vector), emit_ir


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Sum the lanes of `vector`."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        scalar_type = ir.FloatType()
        function_type = ir.FunctionType(scalar_type, [scalar_type, vector.llvm_type])
        name = f"llvm.vector.reduce.fadd.v{vector.llvm_type.count}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [scalar_type(-0.0), *operands], fastmath=["reassoc"])

    return types.float32(vector), emit_ir


@intrinsic
def reduce_four_sums(_: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Return the lane sums of four vectors as one vector, in half the operations of four calls to `reduce_sum`."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        def add_adjacent_lanes(left: Any, right: Any, width: int) -> Any:
            mask_type = ir.VectorType(ir.IntType(32), width)
            even = builder.shuffle_vector(left, right, mask_type(list(range(0, 2 * width, 2))))
            odd = builder.shuffle_vector(left, right, mask_type(list(range(1, 2 * width, 2))))
            return builder.fadd(even, odd)

        width = first.llvm_type.count
        first_pair = add_adjacent_lanes(operands[0], operands[1], width)
        second_pair = add_adjacent_lanes(operands[2], operands[3], width)
        sums = add_adjacent_lanes(first_pair, second_pair, width)
        while width > 4:
            width //= 2
            sums = add_adjacent_lanes(sums, sums, width)
        return sums

    return Vector(4)(first, first, first, first), emit_ir


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Request the cache line of `array[index]` without waiting for it."""

    def emit_ir(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        pointer = _get_pointer(context, builder, signature, operands, Vector(1))
        flag_type = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, flag_type, flag_type, flag_type])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        read_access = flag_type(0)
        high_locality = flag_type(3)
        data_cache = flag_type(1)
        builder.call(function, [pointer, read_access, high_locality, data_cache])

    return types.none(array, types.UniTuple(types.intp, array.ndim)), emit_ir


def _get_pointer(context: Any, builder: Any, signature: Any, operands: Any, vector: Vector) -> Any:
    """Return a pointer to a `vector` at `array[index]`, where those are the first two `operands`."""
    array_type = signature.args[0]
    index = cgutils.unpack_tuple(builder, operands[1])
    array = context.make_array(array_type)(context, builder, operands[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, ir.VectorType(ir.FloatType(), vector.width).as_pointer())


def _resize_vector(builder: Any, values: Any, width: int) -> Any:
    """Truncate or zero-pad the LLVM vector `values` to `width` lanes."""
    lanes = [min(lane, values.type.count) for lane in range(width)]
    return builder.shuffle_vector(values, values.type(None), ir.VectorType(ir.IntType(32), width)(lanes))
