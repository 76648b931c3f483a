"""Calls torch's exported C++ dump functions through ctypes, which frees the GIL; its bindings keep it."""

import ctypes
import os
import sys
from collections.abc import Callable

_STRING_REFERENCE = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


class _String(ctypes.Structure):
    """libstdc++'s std::string in the C++11 ABI, which the symbols' names guarantee."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("inline", ctypes.c_char * 16))


def _loaded(library: str) -> ctypes.CDLL | None:
    path = os.path.join(os.path.dirname(sys.modules["torch"].__file__ or ""), "lib", library)
    try:
        return ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def symbol_name(function: str, takes_backend: bool) -> str:
    """The mangled name of `std::string c10d::<function>(bool, bool, bool[, const std::string&])`."""
    tail = f"Ebbb{_STRING_REFERENCE}" if takes_backend else "B5cxx11Ebbb"
    return f"_ZN4c10d{len(function)}{function}{tail}"


def pickle_dump(library: str, function: str, backend: str | None = None) -> Callable[[bool], bytes] | None:
    """A function from `with_entries` to a stackless pickle, or None where this build has no such symbol."""
    handle = _loaded(library)
    dump = getattr(handle, symbol_name(function, backend is not None), None)
    delete = getattr(handle, "_ZdlPv", None)
    if dump is None or delete is None:
        return None
    dump.restype = _String
    dump.argtypes = [ctypes.c_bool] * 3 + ([] if backend is None else [ctypes.POINTER(_String)])
    delete.restype = None
    delete.argtypes = [ctypes.c_void_p]
    name = ctypes.create_string_buffer((backend or "").encode())
    extra = [] if backend is None else [_String(ctypes.addressof(name), len(name.value))]

    def call(with_entries: bool, _keep_alive: object = name) -> bytes:
        # Stacks would make this thread take the GIL in C++ and import inductor.
        result = dump(with_entries, False, False, *extra)
        try:
            return ctypes.string_at(result.data, result.size)
        finally:
            # A dump is never short enough to live inside the string itself.
            if result.size >= 16:
                delete(result.data)

    return call
