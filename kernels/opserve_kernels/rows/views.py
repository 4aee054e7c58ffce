"""What one row reads of a strided view, in a form that does not depend on the number of rows."""

from typing import NamedTuple

from opserve_kernels.dtypes import Shape
from opserve_kernels.ir.tensor import Layout, Storage, Tensor, layout_of


class RowAxis(NamedTuple):
    """An axis that counts the rows, perhaps among other things: it is [any, rows, run] merged."""

    number: int
    run: int


class Share(NamedTuple):
    """What each row has of a storage that is [any, rows, run]. With a run of 0, each has it all."""

    storage: Storage
    run: int


class View(NamedTuple):
    """Some elements of a share, whose own are numbered as if no other row's lay between them."""

    share: Share
    offset: int
    layout: Layout


def row_axis(out: Tensor, run: int, rows: int) -> RowAxis | None:
    """The axis of a step's result that counts the rows, if its storage is [any, rows, run]."""
    for number, (size, stride) in enumerate(zip(out.shape, out.strides, strict=True)):
        if size > 1 and run % stride == 0 and size % (run // stride * rows) == 0:
            return RowAxis(number, run // stride)
    return None


def row_shape(shape: Shape, axis: RowAxis | None, rows: int) -> Shape:
    if axis is None:
        return shape
    return (*shape[: axis.number], shape[axis.number] // rows, *shape[axis.number + 1 :])


def row_view(tensor: Tensor, shape: Shape, axis: RowAxis | None, rows: int) -> View | None:
    """What each row reads of a tensor that is broadcast to `shape`. It is None unless every row
    reads the same elements, or each reads the same places of a share of its own."""
    sizes, strides, run = list(shape), list(tensor.strides_for(shape)), 0
    if axis is not None:
        at, run = axis.number, strides[axis.number] * axis.run
        sizes[at : at + 1] = sizes[at] // (rows * axis.run), axis.run
        strides[at : at + 1] = run * rows, strides[at]
    if run == 0:
        return View(Share(tensor.storage, 0), tensor.offset, layout_of((*sizes,), (*strides,)))
    period = run * rows
    if run < 0 or tensor.storage.size % period:
        return None
    # A stride either jumps whole periods, or must stay inside the first row's run.
    periods, first = divmod(tensor.offset, period)
    reach = [(n - 1) * step for n, step in zip(sizes, strides, strict=True) if step % period]
    if first + sum(min(r, 0) for r in reach) < 0 or first + sum(max(r, 0) for r in reach) >= run:
        return None
    own = tuple(step if step % period else step // rows for step in strides)
    return View(Share(tensor.storage, run), periods * run + first, layout_of((*sizes,), own))


def through_copy(view: View, copied: View) -> View:
    """The same elements as a view of what was copied, or else as they are.

    A reshape may copy with several rows and not with one, and the two must still look alike.
    """
    digits, place = [], view.offset  # of the first element, in the mixed radix of `copied`
    for size, _ in copied.layout:
        place, digit = divmod(place, size)
        digits.append(digit)
    lowest, highest, sizes, strides = digits.copy(), digits.copy(), list[int](), list[int]()
    for count, step in view.layout:
        for number, (size, stride) in enumerate(copied.layout):
            if count == 1 or step == 0:
                break
            if step % size == 0:
                step //= size
                continue
            taken = count if abs(step) * (count - 1) < size else size // abs(step)
            if taken != count and (size % step or count % taken):
                return view
            (highest if step > 0 else lowest)[number] += step * (taken - 1)
            sizes.insert(0, taken)
            strides.insert(0, step * stride)
            count, step = count // taken, 1 if step > 0 else -1
        if count > 1 and step:
            return view
        sizes.insert(0, count)
        strides.insert(0, 0)
    bounds = zip(lowest, highest, copied.layout, strict=True)
    if not all(low >= 0 and high < size for low, high, (size, _) in bounds):
        return view  # a digit would carry into the next
    offset = sum(digit * stride for digit, (_, stride) in zip(digits, copied.layout, strict=True))
    return View(copied.share, copied.offset + offset, layout_of((*sizes,), (*strides,)))
