"""Puts Python functions in place of those of one of CuPy's compiled modules.

Cython modules call each other through C pointers, which they fetch at import from the capsules in
`__pyx_capi__`. So each capsule is pointed at a small C function that calls Python. A ctypes
callback would not do: it swallows exceptions.
"""

import atexit
import ctypes
import re
from collections.abc import Callable
from types import ModuleType

from tests.emulator import cache

_PREAMBLE = """
typedef struct object PyObject;
PyObject *PyObject_CallFunction(PyObject *, const char *, ...);
long PyLong_AsLong(PyObject *);
void Py_IncRef(PyObject *), Py_DecRef(PyObject *);
extern PyObject _Py_NoneStruct;

int exiting; /* CuPy's destructors may run after the handlers' modules are gone */

static PyObject *none(void) {
    Py_IncRef(&_Py_NoneStruct);
    return &_Py_NoneStruct;
}

static long to_integer(PyObject *result, long on_error) {
    if (!result) return on_error;
    long value = PyLong_AsLong(result);
    Py_DecRef(result);
    return value;
}
"""

# Each type in a capsule's signature, with its C type here and its code for PyObject_CallFunction.
_PARAMETERS = {
    "int": ("int", "i"),
    "cudaMemcpyKind": ("int", "i"),
    "unsigned int": ("unsigned", "I"),
    "intptr_t": ("long", "l"),
    "size_t": ("unsigned long", "k"),
    "PyObject *": ("PyObject *", "O"),
}
# What a function returns to make Cython look for an exception.
_ERROR_VALUES = {"int": -1, "unsigned int": 0, "intptr_t": 0}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_set_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def _trampoline(name: str, signature: str) -> str:
    result, listed = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    # Cython's own parameters come last, and are ignored.
    kinds = [_PARAMETERS[p] for p in listed.split(", ") if p != "void" and "__pyx" not in p]
    parameters = ", ".join(f"{c_type} a{i}" for i, (c_type, _) in enumerate(kinds))
    arguments = "".join(f", a{i}" for i in range(len(kinds)))
    codes = "".join(code for _, code in kinds)
    call = f'PyObject_CallFunction(handler_{name}, "({codes})"{arguments})'
    if result in _ERROR_VALUES:
        result, value = "long", f"exiting ? 0 : to_integer({call}, {_ERROR_VALUES[result]})"
    else:
        result, value = "PyObject *", f"exiting ? none() : {call}"
    return f"PyObject *handler_{name};\n{result} hook_{name}({parameters}) {{ return {value}; }}\n"


def replace(module: ModuleType, handlers: dict[str, Callable[..., object]]) -> None:
    """Only modules that are imported afterwards see the change. `handlers` must stay alive."""
    capsules = {name: module.__pyx_capi__[name] for name in handlers}
    source = _PREAMBLE + "".join(
        _trampoline(name, _capsule_name(capsule).decode()) for name, capsule in capsules.items()
    )
    library = cache.load(
        cache.cached(
            f"hooks-{cache.digest(source)}.so",
            lambda output: cache.compile_c(output, ["-O1", "-xc", "-"], source),
        )
    )
    for name, handler in handlers.items():
        setattr(module, name, handler)
        ctypes.py_object.in_dll(library, f"handler_{name}").value = handler
        _set_capsule_pointer(capsules[name], ctypes.cast(library[f"hook_{name}"], ctypes.c_void_p))
    atexit.register(setattr, ctypes.c_int.in_dll(library, "exiting"), "value", 1)
