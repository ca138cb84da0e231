"""How much of a contiguous KV cache is in use, from its tensors' shapes alone."""

from collections import Counter
from typing import Any, NamedTuple

# In any other kind, such as a quantised one, `keys` and `values` are not the whole of a layer.
_IS_STATIC = {
    "DynamicLayer": False,
    "DynamicSlidingWindowLayer": False,
    "StaticLayer": True,
    "StaticSlidingWindowLayer": True,
}


class Layout(NamedTuple):
    """The positions that have been written, and the padding among them."""

    length: int
    leading: list[int]  # for each prompt
    trailing: list[int]  # for each sequence


class Usage(NamedTuple):
    """In bytes."""

    allocated: float = 0
    live: float = 0
    reserved: float = 0  # by static layers
    written: float = 0  # of what is reserved

    @property
    def fragmentation(self) -> float:
        return max(1 - self.live / self.allocated, 0.0) if self.allocated else 0.0

    @property
    def utilization(self) -> float | None:
        """A dynamic cache grows as needed, so it has no capacity to be a share of."""
        return self.written / self.reserved if self.reserved else None


def total(usages: list[Usage]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))


def usage_of(cache: Any, layout: Layout) -> Usage | None:
    sizes: Counter[tuple[int, bool]] = Counter()
    for layer in cache.layers:
        if (is_static := _IS_STATIC.get(type(layer).__name__)) is None:
            return None
        keys, values = layer.keys, layer.values
        if keys is not None and values is not None and (size := keys.nbytes + values.nbytes):
            sizes[keys.shape[-2], is_static] += size
    usages = []
    for (slots, is_static), size in sizes.items():
        written = min(slots, layout.length) if is_static else slots
        slid_out = max(layout.length - written, 0)
        leading = _mean([max(padding - slid_out, 0) for padding in layout.leading])
        trailing = _mean([min(padding, written) for padding in layout.trailing])
        live = size * (written - leading - trailing) / slots
        usages.append(Usage(size, live, size * is_static, size * is_static * written / slots))
    return total(usages)


def _mean(values: list[int]) -> float:
    return sum(values) / len(values) if values else 0.0
