"""A device array: it wraps a NumPy array, is not one, and does not mix with one."""

import math
import operator
from types import SimpleNamespace

import numpy as np

from tests.standin import names
from tests.standin.machine import Device, Memory, StandInError, machine

DLPACK_CUDA = 2


class ndarray:
    __slots__ = ("_data", "_memory")
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, data, memory=None):
        if data.dtype.char not in "?bhilqBHILQefdFD" or not data.dtype.isnative:
            raise ValueError(f"Unsupported dtype {data.dtype}")
        self._data = data
        self._memory = memory or Memory(data.nbytes)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __repr__(self):
        return f"<on stand-in device {self._memory.device}: {self._data!r}>"

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        return run("getitem", operator.getitem, (self, _index(key)))

    def __setitem__(self, key, value):
        _refuse_sequences("setitem", [value])
        key = _index(key)
        _check_assignment(self, key, value)
        run("setitem", operator.setitem, (self, key, value), written=[self])

    def __dlpack_device__(self):
        return DLPACK_CUDA, self._memory.device

    def __dlpack__(self, stream=None):
        return self

    @property
    def device(self):
        return Device(self._memory.device)

    @property
    def data(self):
        return SimpleNamespace(ptr=self)

    def get(self, stream=None, order="C", out=None):
        return self._download("get", stream, order, out)

    def _download(self, cause, stream=None, order="C", out=None):
        stream = stream or machine.streams[self._memory.device]
        machine.launch("download", reads=[self._memory], stream=stream)
        machine.wait(cause, stream)
        machine.downloads += 1
        machine.downloaded_bytes += self.nbytes
        if out is None:
            return np.array(self._data, order=order)
        np.copyto(out, self._data, casting="no")
        return out

    def set(self, arr, stream=None):
        if type(arr) is not np.ndarray or arr.dtype != self.dtype:
            raise TypeError(f"only a numpy.ndarray of {self.dtype} can be set to this array")
        if arr.shape != self.shape:
            raise ValueError("Shape mismatch")
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        # CuPy reorders through pageable memory.
        source = np.asarray(arr, order="C" if self.flags.c_contiguous else "F")
        machine.upload(source, self._memory, stream)
        self._data[...] = source


def upload(host):
    """A new device array that takes over the NumPy array `host`."""
    array = ndarray(host)
    machine.upload(host, array._memory)
    return array


def _index(key):
    parts = key if isinstance(key, tuple) else (key,)
    # CuPy takes host indices, at the price of an upload.
    parts = [upload(np.array(p)) if isinstance(p, list | np.ndarray) else p for p in parts]
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        machine.wait("mask")
    return tuple(parts)


def _check_assignment(target, key, value):
    """NumPy assigns in order, from a copy if need be. A card does neither."""
    index, data = _unwrap("setitem", key, found := []), target._data
    if not isinstance(value, ndarray):
        if found:  # a scatter takes its value from device memory
            upload(np.array(value))
        return
    overlaps = value._memory is target._memory
    if found:
        if overlaps and np.shares_memory(data, value._data):
            raise StandInError("a scatter would read values that it is overwriting")
        owner = np.empty(data.shape, np.intp)
        shape = owner[index].shape
        owner[index] = numbers = np.arange(math.prod(shape)).reshape(shape)
        if (owner[index] != numbers).any() and value.size > 1:
            raise StandInError("a scatter names one entry twice, and either value may win")
    elif overlaps and (part := data[(*index, ...) if ... not in index else index]).size:
        memcpy = part.flags.c_contiguous and part.strides == value.strides
        moves = part.ctypes.data != value._data.ctypes.data
        if memcpy and moves and np.shares_memory(part, value._data):
            raise StandInError("CuPy would memcpy between ranges that overlap")


def _refuse_sequences(name, operands):
    for operand in operands:
        if isinstance(operand, list | tuple):
            raise TypeError(f"{name}: Unsupported type {type(operand)}")


def _unwrap(name, value, found):
    if isinstance(value, ndarray):
        found.append(value)
        return value._data
    if isinstance(value, np.ndarray):
        raise TypeError(f"{name}: Unsupported type {type(value)}")
    if type(value) in (list, tuple):
        return type(value)(_unwrap(name, item, found) for item in value)
    return value


def _wrap(name, value, operands, fresh):
    if isinstance(value, list | tuple):
        items = [_wrap(name, item, operands, fresh) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None:
        return None
    value = np.asarray(value)
    for operand in operands:
        if value is operand._data:
            return operand
        base = value.base
        empty_view = not value.size and (base is operand._data or base is operand._data.base)
        if base is not None and (empty_view or np.may_share_memory(value, operand._data)):
            return ndarray(value, operand._memory)
    if name.removeprefix("ndarray.") not in names.KEEPING_ORDER:
        value = np.asarray(value, order="C")
    if name in names.INEXACT and value.dtype.kind == "f":
        value = np.where(np.isfinite(value) & (value != 0), np.nextafter(value, 0), value)
    fresh.append(ndarray(value))
    return fresh[-1]


def run(name, function, args, kwargs=None, written=()):
    """Applies a NumPy function as one operation on the current stream. A view is no operation."""
    operands, fresh, written = [], [], list(written)
    kwargs = kwargs or {}
    _unwrap(name, kwargs.get("out"), written)
    args = _unwrap(name, tuple(args), operands)
    kwargs = {key: _unwrap(name, value, operands) for key, value in kwargs.items()}
    with np.errstate(all="ignore"):
        result = _wrap(name, function(*args, **kwargs), operands, fresh)
    if name.endswith("matmul"):
        _copy_for_product(*args[:2])
    if written or fresh:
        machine.launch(name, [a._memory for a in operands], [a._memory for a in written + fresh])
    return result


def _copy_for_product(*operands):
    """A batched matmul makes each operand C-ordered first, which expands a broadcast one."""
    if max(operand.ndim for operand in operands) > 2:
        _held_at_once = [Memory(x.nbytes) for x in operands if not x.flags.c_contiguous]


def check_keywords(name, kwargs, allowed):
    for key in kwargs.keys() - allowed:
        raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")


def _waits(name, args):
    if name == "where":
        return len(args) == 1
    if name.endswith("repeat"):
        return len(args) > 1 and isinstance(args[1], ndarray)
    return name in names.WAITING


def wrap_function(name, function, keywords, takes_array=True):
    def wrapped(*args, **kwargs):
        check_keywords(name, kwargs, keywords)
        if takes_array:
            first = args[0] if isinstance(args[0], list | tuple) else args[:1]
            if not all(isinstance(item, ndarray) for item in first):
                raise TypeError(f"{name}: Unsupported type {type(args[0])}")
        if name == "ndarray.sort" and not args[0].flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        result = run(name, function, args, kwargs, args[:1] if name in names.IN_PLACE else ())
        if _waits(name, args):
            machine.wait(name)
        return result

    wrapped.keywords = keywords
    return wrapped


class ufunc:
    def __init__(self, function):
        self._function, self._name = function, function.__name__

    def __call__(self, *args, **kwargs):
        check_keywords(self._name, kwargs, names.UFUNC_KEYWORDS)
        _refuse_sequences(self._name, args)
        return run(self._name, self._function, args, kwargs, args[self._function.nin :])

    def outer(self, a, b):
        return run("outer", self._function.outer, (a, b))

    def at(self, a, indices, b):
        if self._name not in ("add", "subtract", "maximum", "minimum") or a.dtype.kind == "c":
            raise NotImplementedError(f"`cupy.{self._name}.at` is not supported for {a.dtype}")
        if self._name in ("add", "subtract") and a.dtype.kind == "f":
            raise StandInError("atomic sums of floats come in any order: the bits would vary")
        run("at", self._function.at, (a, _index(indices), b), written=[a])


def diagonal(a, *args, **kwargs):
    view = a.diagonal(*args, **kwargs)
    view.flags.writeable = a.flags.writeable  # unlike NumPy's, CuPy's can be written to
    return view


def _add_members():
    def forward(name):
        return property(lambda self: getattr(self._data, name))

    def view(name):
        def assign(self, value):
            getattr(self, name)[...] = value

        return property(lambda self: run(name, operator.attrgetter(name), (self,)), assign)

    def to_host(name):
        return lambda self, *args: getattr(self._download(name.strip("_")), name)(*args)

    def operation(name, in_place=False):
        def method(self, *other):
            _refuse_sequences(name, other)
            function = getattr(np.ndarray, f"__{name}__")
            if other and not isinstance(other[0], ndarray | np.ndarray) and not np.isscalar(*other):
                return NotImplemented
            return run(name, function, (self, *other), written=[self] if in_place else ())

        setattr(ndarray, f"__{name}__", method)

    for name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
        setattr(ndarray, name, forward(name))
    for name in ("T", "mT", "real", "imag"):
        setattr(ndarray, name, view(name))
    for name in ("__bool__", "__int__", "__float__", "__complex__", "__format__", "item", "tolist"):
        setattr(ndarray, name, to_host(name))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
        operation(name)
    arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    for name in (*arithmetic, "and", "or", "xor", "lshift", "rshift"):
        operation(name)
        operation("r" + name)
        operation("i" + name, in_place=True)
    for name in ("matmul", "rmatmul"):
        operation(name)
    for name, keywords in names.METHODS.items():
        function = diagonal if name == "diagonal" else getattr(np.ndarray, name)
        setattr(ndarray, name, wrap_function(f"ndarray.{name}", function, keywords))


_add_members()
