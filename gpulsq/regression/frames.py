"""For `gpulsq.sklearn`."""

from gpulsq.inputs.frames import plain

__all__ = ["plain"]
