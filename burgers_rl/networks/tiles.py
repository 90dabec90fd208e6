"""Matrix products in the CPU's vector registers, as building blocks for numba.

A *tile* is ROWS vectors of LANES float32 numbers: a patch of a product that stays in registers
while it is summed. Compilers do not find that arrangement in plain loops, and BLAS cannot read
its rows from all over an array. Arrays count as flat here, and no index is checked.
"""

from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

LANES = 16
# Eight registers of independent sums keep two multipliers busy. No result depends on this.
ROWS = 8 if binding.get_host_cpu_features().get("avx512f") else 4
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_TILE = ir.ArrayType(_VECTOR, ROWS)
_STARTS = types.UniTuple(types.int64, ROWS)
intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which mypy would miss


class _Tile(types.Type):
    pass


_tile = _Tile("tile")


@register_model(_Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _TILE)


def _at(context: Any, builder: Any, kind: Any, array: Any, index: Any, vector: bool = True) -> Any:
    """A pointer to the number at `index`, or to the vector that starts there."""
    pointer = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(pointer, _VECTOR.as_pointer()) if vector else pointer


@intrinsic
def looked_up(typing: Any, table: Any, first: Any, width: Any) -> Any:
    """Where the rows table[first], table[first + 1], ... start, each being `width` long."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, index, size = args
        places = (builder.add(index, index.type(i)) for i in range(ROWS))
        rows = (builder.load(_at(context, builder, table, array, i, False)) for i in places)
        return context.make_tuple(builder, _STARTS, [builder.mul(row, size) for row in rows])

    return _STARTS(table, types.int64, types.int64), code


@intrinsic
def spaced(typing: Any, first: Any, step: Any) -> Any:
    """first, first + step, first + 2 step, ..."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        offsets = (builder.mul(args[1], args[1].type(i)) for i in range(ROWS))
        return context.make_tuple(builder, _STARTS, [builder.add(args[0], x) for x in offsets])

    return _STARTS(types.int64, types.int64), code


@intrinsic
def zeros(typing: Any) -> Any:
    return _tile(), lambda *_: _TILE(None)


@intrinsic
def add_outer(typing: Any, tile: Any, a: Any, starts: Any, k: Any, b: Any, first: Any) -> Any:
    """The tile whose row i is tile[i] + a[starts[i] + k] * b[first : first + LANES]."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, left, rows, column, right, index = args
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        vector = builder.load(_at(context, builder, b, right, index), align=4)
        everywhere = ir.VectorType(ir.IntType(32), LANES)(None)
        for i in range(ROWS):
            place = builder.add(builder.extract_value(rows, i), column)
            number = builder.load(_at(context, builder, a, left, place, False))
            single = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
            spread = builder.shuffle_vector(single, single, everywhere)
            row = builder.call(fused, [spread, vector, builder.extract_value(total, i)])
            total = builder.insert_value(total, row, i)
        return total

    return _tile(tile, a, starts, types.int64, b, types.int64), code


@intrinsic
def add_to(typing: Any, out: Any, starts: Any, k: Any, tile: Any) -> Any:
    """out[starts[i] + k :][:LANES] += tile[i], row after row, so two rows may share a start."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, rows, column, total = args
        for i in range(ROWS):
            place = builder.add(builder.extract_value(rows, i), column)
            pointer = _at(context, builder, out, array, place)
            row = builder.fadd(builder.load(pointer, align=4), builder.extract_value(total, i))
            builder.store(row, pointer, align=4)

    return types.void(out, starts, types.int64, tile), code
