"""C-ordered arrays for use inside compiled kernels, in a fraction of Numba's instructions."""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.npydecl import parse_dtype

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.simd import intrinsic

#: The alignment that Numba gives its own arrays.
_ALIGNMENT = 32


@intrinsic
def _view_items(_typing: Any, array: Any, start: Any, shape: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sizes = cgutils.unpack_tuple(builder, arguments[2])
        return emit_view(context, builder, array, arguments[0], arguments[1], sizes)

    if array.layout != "C":
        raise TypeError(f"view_items needs a C-ordered array, not {array}")
    view_type = array.copy(ndim=len(shape))
    return view_type(array, types.intp, types.UniTuple(types.intp, len(shape))), emit


#: Returns ``array.ravel()[start:]`` as a view of a ``shape``, which must fit.
view_items: Callable[[HostArray, int, tuple[int, ...]], HostArray] = _view_items


def emit_view(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, shape: Sequence[Any]
) -> Any:
    """Emit `view_items`."""
    get_position = context.data_model_manager[array_type].get_field_position
    meminfo, data = (
        builder.extract_value(array, get_position(name)) for name in ("meminfo", "data")
    )
    context.nrt.incref(builder, array_type, array)
    view_type = array_type.copy(ndim=len(shape))
    return _emit_array(context, builder, view_type, shape, meminfo, builder.gep(data, [start]))


def _define_allocator(*, is_zeroed: bool) -> Any:
    @intrinsic
    def allocate(_typing: Any, shape: Any, dtype: Any = None) -> Any:
        is_tuple, dtype = isinstance(shape, types.BaseTuple), dtype or types.none
        item_type = types.float64 if dtype == types.none else parse_dtype(dtype)
        array_type = types.Array(item_type, len(shape) if is_tuple else 1, "C")

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            sizes = cgutils.unpack_tuple(builder, arguments[0]) if is_tuple else arguments[:1]
            byte_count = _emit_strides(context, builder, array_type, sizes)[0]
            is_negative = cgutils.is_neg_int(builder, reduce(builder.or_, sizes))
            byte_count = builder.select(is_negative, byte_count.type(sys.maxsize), byte_count)
            meminfo = context.nrt.meminfo_alloc_aligned_unchecked(builder, byte_count, _ALIGNMENT)
            with cgutils.if_unlikely(builder, cgutils.is_null(builder, meminfo)):
                context.call_conv.return_user_exc(builder, MemoryError, ("allocation failed",))
            data = context.nrt.meminfo_data(builder, meminfo)
            if is_zeroed:
                cgutils.memset(builder, data, byte_count, 0)
            data = builder.bitcast(data, context.get_data_type(item_type).as_pointer())
            return _emit_array(context, builder, array_type, sizes, meminfo, data)

        shape_type = types.UniTuple(types.intp, len(shape)) if is_tuple else types.intp
        return array_type(shape_type, dtype), emit

    return allocate


def _emit_strides(context: Any, builder: Any, array_type: Any, shape: Sequence[Any]) -> list[Any]:
    """Return the bytes of the whole array, followed by its strides."""
    item_size = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    return list(accumulate(reversed(shape), builder.mul, initial=item_size))[::-1]


def _emit_array(
    context: Any, builder: Any, array_type: Any, shape: Sequence[Any], meminfo: Any, data: Any
) -> Any:
    _, *strides = _emit_strides(context, builder, array_type, shape)
    fields = {"meminfo": meminfo, "data": data, "itemsize": strides[-1]}
    fields["nitems"] = reduce(builder.mul, shape)
    fields["shape"], fields["strides"] = (cgutils.pack_array(builder, v) for v in (shape, strides))
    array, model = context.get_constant_null(array_type), context.data_model_manager[array_type]
    for name, value in fields.items():
        array = builder.insert_value(array, value, model.get_field_position(name))
    return array


#: ``np.empty`` and ``np.zeros``, of which Numba would compile each signature separately.
allocate_empty: Callable[..., HostArray] = _define_allocator(is_zeroed=False)
allocate_zeros: Callable[..., HostArray] = _define_allocator(is_zeroed=True)
