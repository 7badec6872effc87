"""The checks that stand between a tensor and a raw pointer."""

from collections.abc import Sequence

from torch import Tensor

from lightning_stable_opt.kernels.spec import Slot
from lightning_stable_opt.torch_private import has_own_memory


def is_flat(tensors: Sequence[Tensor], slots: Sequence[Slot]) -> bool:
    """Whether a weight, which comes first, and its other tensors are dense, alike and as `slots` say."""
    weight = tensors[0]
    return is_dense(weight) and all(
        has_own_memory(tensor)
        and not tensor.is_neg()
        and (tensor.dtype, tensor.device) == (slot.encoding.dtype, weight.device)
        and (slot.per != "element" or (tensor.shape == weight.shape and same_strides(tensor, weight)))
        and (slot.per != "block" or tensor.is_contiguous())
        for tensor, slot in zip(tensors, slots, strict=True)
    )


def span_of(tensor: Tensor) -> int:
    """The elements' worth of memory from a tensor's first element to its last, gaps included."""
    elements = tensor.numel()
    if not elements or tensor.is_contiguous():
        return elements
    return 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))


def fits_its_storage(tensor: Tensor) -> bool:
    """False once offloading has freed or shrunk the storage. torch's own operators do not check this."""
    offset, room = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    if not offset and tensor.is_contiguous():  # a new gradient, on every step
        return tensor.nbytes <= room
    elements = span_of(tensor)
    return not elements or (offset + elements) * tensor.element_size() <= room


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, each once, in some order of the dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost. Those of size 1 come last."""
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda at: (tensor.shape[at] == 1, -tensor.stride()[at])))


def same_strides(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape lie alike in memory. A dimension of size 1 has no say."""
    if one.is_contiguous() and other.is_contiguous():
        return True
    ours, theirs = one.stride(), other.stride()
    return ours == theirs or all(a == b or n == 1 for a, b, n in zip(ours, theirs, one.shape, strict=True))
