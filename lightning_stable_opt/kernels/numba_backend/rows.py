"""The loop for kinds whose state has scales: one turn for each block of `SCALED` elements.

Such an item's length counts every block as full, so that the schedule cuts it between blocks. A block that
ends a row early is copied to the stack, padded with zeros, and copied back, so one body serves for all.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from lightning_stable_opt.kernels.numba_backend.lanes import I8, I64
from lightning_stable_opt.kernels.spec import SCALED

HEADER = ("width", "columns")  # after the addresses in the table: a row's elements, and its blocks


class Block(NamedTuple):
    number: ir.Value
    first: ir.Value  # element
    addresses: dict[str, ir.Value]  # of that element in each tensor, or of its copy
    written: set[str]  # for the body to fill


def first_element(builder: ir.IRBuilder, row: Mapping[str, ir.Value], start: ir.Value) -> ir.Value:
    """The element that a padded position stands for."""
    padded = builder.mul(row["columns"], I64(SCALED))
    within = _least(builder, builder.urem(start, padded), row["width"])
    return builder.add(builder.mul(builder.udiv(start, padded), row["width"]), within)


@contextmanager
def each_block(
    builder: ir.IRBuilder, row: Mapping[str, ir.Value], sizes: dict[str, int], start: ir.Value, end: ir.Value
) -> Iterator[Block]:
    """`sizes` has the bytes of an element of each tensor that the body uses."""
    padded = builder.mul(row["columns"], I64(SCALED))
    next_first = cgutils.alloca_once_value(builder, first_element(builder, row, start))
    next_place = cgutils.alloca_once_value(builder, builder.urem(start, padded))
    copies = {key: cgutils.alloca_once(builder, I8, size=SCALED * size) for key, size in sizes.items()}
    with cgutils.for_range_slice(builder, start, end, I64(SCALED)) as (position, _):
        first, place = builder.load(next_first), builder.load(next_place)
        count = _least(builder, builder.sub(row["width"], _least(builder, place, row["width"])), I64(SCALED))
        builder.store(builder.add(first, count), next_first)
        place = builder.add(place, I64(SCALED))
        builder.store(builder.select(builder.icmp_signed("==", place, padded), I64(0), place), next_place)

        short = builder.icmp_signed("<", count, I64(SCALED))
        homes = {
            key: builder.inttoptr(builder.add(row[key], builder.mul(first, I64(size))), I8.as_pointer())
            for key, size in sizes.items()
        }
        with builder.if_then(short, likely=False):
            for key, size in sizes.items():
                cgutils.memset(builder, copies[key], I64(SCALED * size), 0)
                cgutils.raw_memcpy(builder, copies[key], homes[key], count, size)
        addresses = {
            key: builder.ptrtoint(builder.select(short, copies[key], homes[key]), I64) for key in sizes
        }
        block = Block(builder.udiv(position, I64(SCALED)), first, addresses, set())
        yield block
        with builder.if_then(short, likely=False):
            for key in sorted(block.written):
                cgutils.raw_memcpy(builder, homes[key], copies[key], count, sizes[key])


def _least(builder: ir.IRBuilder, one: ir.Value, other: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", one, other), one, other)
