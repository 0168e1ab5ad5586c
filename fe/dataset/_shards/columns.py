"""One type for each column of all the shards, and its values as NumPy arrays."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fe._core.errors import DataError
from fe.op.numpyop._block import objects

Arrays = dict[str, np.ndarray]
"""Columns with a row for each sample. Numbers of one shape are stacked, and all else is held as objects."""

CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
EXACT = 2**53
"""Up to here, a float holds every whole number."""


class ColumnType(NamedTuple):
    """How a column comes out. With `boxed`, as Python objects: whole numbers too large for a float, and None."""

    arrow: pa.DataType
    boxed: bool = False


def parse_dtype(name: str, dtype: Any) -> pa.DataType:
    """The Arrow type of one of the argument `dtypes`."""
    if dtype in (str, "str", "string"):
        return pa.string()
    try:
        if dtype is not None and np.dtype(dtype).kind in "biuf":
            return pa.from_numpy_dtype(np.dtype(dtype))
    except TypeError:
        pass
    raise TypeError(f"dtypes takes str or a type of number, such as 'float32', but got {dtype!r} for {name!r}.")


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or is_whole(kind)


def is_whole(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def leaf_of(kind: pa.DataType) -> pa.DataType:
    """The type inside any lists."""
    return leaf_of(kind.value_type) if is_list(kind) else kind


def leaves_of(values: Any) -> Any:
    """The values inside any lists."""
    return leaves_of(pc.list_flatten(values)) if is_list(values.type) else values


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType], deep: bool = False) -> pa.DataType:
    """`kind`, with `change` made to the type inside its lists, and with `deep` to those inside its structs."""
    if pa.types.is_dictionary(kind):
        return with_leaves(kind.value_type, change, deep)
    if is_list(kind):
        inner = with_leaves(kind.value_type, change, deep)
        return pa.large_list(inner) if pa.types.is_large_list(kind) else pa.list_(inner, getattr(kind, "list_size", -1))
    if deep and pa.types.is_struct(kind):
        return pa.struct([(field.name, with_leaves(field.type, change, deep)) for field in kind])
    return change(kind)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type that holds the values of both. None if there is none, as for text and numbers."""
    if one == other:
        return one
    if is_list(one) and is_list(other):
        inner = common_type(one.value_type, other.value_type)
        return None if inner is None else pa.list_(inner)
    if is_number(one) and is_number(other):
        both = pa.from_numpy_dtype(np.result_type(one.to_pandas_dtype(), other.to_pandas_dtype()))
        rounds = is_whole(one) and is_whole(other) and not is_whole(both)  # As uint64 and int64 would.
        return None if rounds or pa.bool_() in (one, other) else both
    try:
        schemas = [pa.schema({"": kind}) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except CAST_ERRORS:
        return None


def mixed_types(name: str, one: str, other: str) -> DataError:
    """The error for a column that holds `one` here and `other` there."""
    return DataError(
        f"The column {name!r} holds {one}, but {other}. Mend the data, leave the column out with `columns`, or name "
        f"its type, as in dtypes={{{name!r}: 'float64'}}, so that a value that does not fit counts as damaged."
    )


def settle(kind: pa.DataType, nullable: bool, huge: bool, declared: pa.DataType | None) -> ColumnType:
    """The type of a column, given all that the shards show of it. Whole numbers that have gaps become floats."""
    if declared is not None:
        return ColumnType(with_leaves(kind, lambda _: declared))
    leaf = leaf_of(kind)
    if nullable and is_whole(leaf) and huge:
        return ColumnType(kind, boxed=True)
    if (nullable and is_whole(leaf)) or (pa.types.is_null(leaf) and is_list(kind)):
        return ColumnType(with_leaves(kind, lambda _: pa.float64()))
    return ColumnType(kind)


def cast(values: Any, kind: pa.DataType) -> Any:
    """`values` as `kind`. A float may be rounded. Any other loss raises one of `CAST_ERRORS`."""
    if values.type == kind:
        return values
    if pa.types.is_boolean(leaf_of(kind)) and is_number(leaf_of(values.type)):
        numbers = leaves_of(values).drop_null().to_numpy(zero_copy_only=False)
        if not np.isin(numbers, (0, 1)).all():
            raise pa.ArrowInvalid("A number other than 0 and 1 is no boolean")
    if not pa.types.is_floating(leaf_of(kind)):
        return values.cast(kind)
    result = values.cast(kind, safe=False)
    if pa.types.is_floating(leaf_of(values.type)) and leaf_of(kind).bit_width < leaf_of(values.type).bit_width:
        before, after = (np.isinf(leaves_of(one).to_numpy(zero_copy_only=False)).sum() for one in (values, result))
        if after > before:
            raise pa.ArrowInvalid(f"A number is too large for {leaf_of(kind)}")
    return result


def lacks_whole_numbers(values: Any) -> bool:
    """Whether `values` are of a type that has no NaN, and have a null."""
    return is_whole(leaf_of(values.type)) and leaves_of(values).null_count > 0


def to_arrays(columns: Mapping[str, Any], types: Mapping[str, ColumnType], count: int, source: str) -> Arrays:
    """The columns `types` of `count` rows of the shard `source`. One that is not among `columns` is all nulls."""
    arrays = {}
    for name, (kind, boxed) in types.items():
        try:
            values = cast(columns[name], kind) if name in columns else pa.nulls(count, kind)
        except CAST_ERRORS as error:
            raise DataError(f"{source}: the column {name!r} does not fit {kind} ({error}). Change `dtypes`.") from None
        values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if not boxed and lacks_whole_numbers(values):
            raise DataError(
                f"{source}: the column {name!r} has a null, which {leaf_of(kind)} cannot hold. "
                f"Pass dtypes={{{name!r}: 'float64'}} to read it as NaN."
            )
        arrays[name] = objects(values.to_pylist()) if boxed else _to_array(values)
    return arrays


def _to_array(values: Any) -> np.ndarray:
    kind = values.type
    if is_number(kind):
        return values.to_numpy(zero_copy_only=False)
    if isinstance(values, pa.FixedShapeTensorArray) and not values.null_count:
        return values.to_numpy_ndarray()
    if not (is_list(kind) and is_number(leaf_of(kind))):
        return objects(values.to_pylist())
    inner, lengths = _to_array(values.flatten()), values.value_lengths().fill_null(0).to_numpy()
    if len(values) and not values.null_count and inner.dtype.kind != "O" and (lengths == lengths[0]).all():
        return inner.reshape(len(values), lengths[0], *inner.shape[1:])
    ends = np.cumsum(lengths).tolist()
    rows = [inner[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
    listed = objects([row.tolist() for row in rows] if inner.dtype.kind == "O" else rows)
    listed[values.is_null().to_numpy(zero_copy_only=False)] = None
    return listed


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The rows of all `parts`, in a new array: stacked, if they all are in the same way."""
    first = parts[0]
    for part in parts:
        if part.dtype != first.dtype or part.shape[1:] != first.shape[1:]:
            return objects([row for part in parts for row in part])
    return np.concatenate(parts)


def overhead(kinds: Collection[pa.DataType]) -> int:
    """About how many bytes a row takes as Python objects, beyond those of its values."""
    return sum(
        0 if is_number(kind) else 256 + overhead([field.type for field in kind]) if pa.types.is_struct(kind) else 96
        for kind in kinds
    )
