"""Calls torch's exported C++ dump functions through ctypes, which frees the GIL; its bindings keep it."""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

_STRING_REFERENCE = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
# What a copy of the default ring takes.
_COPY_BYTES = 3 << 20

# FR_OTEL_NATIVE_DUMPS.
enabled = True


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


class _Heap:
    """The calling thread's part of malloc's heap. Its slow work is done here, with no lock held."""

    def __init__(self, handle: Any) -> None:
        self._malloc, self._free, self._memset = handle.malloc, handle.free, handle.memset
        self._malloc.restype, self._malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
        self._free.restype, self._free.argtypes = None, [ctypes.c_void_p]
        self._memset.restype, self._memset.argtypes = None, [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t]
        self._touched = False

    def touch(self) -> None:
        """Touches the heap's pages before a dump.

        torch copies the ring under the lock that each op needs, and new pages triple that time.
        """
        if not self._touched:
            self._touched = True
            # glibc maps the first block of a size by itself, and gives it back.
            self._free(self._malloc(_COPY_BYTES))
            if block := self._malloc(_COPY_BYTES):
                self._memset(block, 0, _COPY_BYTES)
                self._free(block)

    def tidy(self, size: int) -> None:
        """Makes glibc merge freed blocks now, outside the GIL.

        A dump frees 100,000 small blocks. glibc merges them at the next large request, for 2 to 4 ms.
        """
        self._free(self._malloc(size))


def pickle_dump(library: str, function: str, backend: str | None = None) -> Callable[..., bytes] | None:
    """Returns a function from `with_entries` and `with_stacks` to a pickle.

    None where the symbol is absent.
    """
    handle = _loaded(library)
    dump = getattr(handle, symbol_name(function, backend is not None), None)
    delete = getattr(handle, "_ZdlPv", None)
    if dump is None or delete is None or not enabled:
        return None
    dump.restype = _String
    dump.argtypes = [ctypes.c_bool] * 3 + ([] if backend is None else [ctypes.POINTER(_String)])
    delete.restype = None
    delete.argtypes = [ctypes.c_void_p]
    heap = _Heap(ctypes.CDLL(None))
    name = ctypes.create_string_buffer((backend or "").encode())
    extra = [] if backend is None else [_String(ctypes.addressof(name), len(name.value))]

    def call(with_entries: bool, with_stacks: bool = False, _keep_alive: object = name) -> bytes:
        if with_entries:
            heap.touch()
        result = dump(with_entries, with_stacks, False, *extra)
        try:
            if with_entries:
                heap.tidy(result.size)
            return ctypes.string_at(result.data, result.size)
        finally:
            # A dump is never short enough to live inside the string itself.
            if result.size >= 16:
                delete(result.data)

    return call
