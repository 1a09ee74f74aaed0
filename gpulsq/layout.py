"""From the solver's members and targets to the axes that the user sees."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array


def subscript(index: Any) -> str:
    return f"[{', '.join(str(int(at)) for at in index)}]"


@dataclass(frozen=True)
class Layout:
    """The user's axes (*batch, k), and which of them run over members and over targets."""

    axes: tuple[int, ...]
    member_axes: tuple[int, ...]
    target_axes: tuple[int, ...]
    vectors: bool  # whether results have no axis k
    own_rows: bool  # whether what follows from the rows alone still differs along k
    dtype: np.dtype[Any]

    def segmented(self, count: int) -> "Layout":
        """Member m of a layout without batch axes becomes the members m * count + s."""
        members, targets = ((1, 0), ()) if self.member_axes else ((0,), (1,))
        axes = (count, self.axes[-1])
        return Layout(axes, members, targets, self.vectors, self.own_rows, self.dtype)

    def unsegmented(self) -> "Layout":
        members, targets = ((), (0,)) if self.target_axes else ((0,), ())
        return Layout(self.axes[1:], members, targets, self.vectors, self.own_rows, self.dtype)

    def place_of(self, member: int, target: int = 0) -> tuple[int, ...]:
        """The (*batch, k) position of a member's target."""
        place = [0] * len(self.axes)
        for axes, flat in ((self.member_axes, member), (self.target_axes, target)):
            sizes = [max(1, self.axes[axis]) for axis in axes]
            for axis, at in zip(axes, np.unravel_index(flat, sizes), strict=True):
                place[axis] = int(at)
        return tuple(place)

    def full(self, values: Array, one_target: bool = False) -> Array:
        """(m, ..., k or 1) -> (*batch, ..., k), a view that may repeat itself."""
        split, order, shape = _plan(self, values.shape, one_target)
        values = values.reshape(split).transpose(order)
        return (
            values if values.shape == shape else backend_of(values).xp.broadcast_to(values, shape)
        )

    def shaped(self, values: Array, dtype: Any = None, per_problem: bool = False) -> Array:
        """As `full`, but as a result. With `per_problem`, `values` come without their last axis."""
        drop_k = self.vectors or (per_problem and not self.own_rows)
        shaped = self.full(values[..., None] if per_problem else values, drop_k)
        shaped = shaped[..., 0] if drop_k else shaped
        shaped = shaped.astype(dtype or self.dtype, copy=shaped.size != values.size)
        return shaped[()] if isinstance(shaped, np.ndarray) and shaped.ndim == 0 else shaped


@functools.lru_cache(maxsize=256)
def _plan(layout: Layout, shape: tuple[int, ...], one_target: bool) -> tuple[tuple[int, ...], ...]:
    """For `Layout.full`: the shape with its axes split, their new order, and the final shape."""
    axes, inner = layout.axes, shape[1:-1]
    members = [axes[axis] for axis in layout.member_axes]
    targets = [1 if shape[-1] == 1 else axes[axis] for axis in layout.target_axes]
    split, after = (*members, *inner, *targets), len(members) + len(inner)
    place = {axis: at for at, axis in enumerate(layout.member_axes)}
    place |= {axis: after + at for at, axis in enumerate(layout.target_axes)}
    *batch, k = (place[axis] for axis in range(len(axes)))
    final = (*axes[:-1], *inner, split[k] if one_target else axes[-1])
    return split, (*batch, *range(len(members), after), k), final
