"""The two C functions that Python does not wrap."""

import _ctypes

_PR_SET_DUMPABLE = 4


class _Int(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "i"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL
    _restype_ = _Int


_process = _ctypes.dlopen(None)  # type: ignore[arg-type]
_prctl = _Function(_ctypes.dlsym(_process, "prctl"))
_fflush = _Function(_ctypes.dlsym(_process, "fflush"))


def set_dumpable(dumpable: bool) -> None:
    """Others of the same user cannot reach a non-dumpable process's memory or descriptors."""
    if _prctl(_PR_SET_DUMPABLE, int(dumpable), 0, 0, 0):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")


def flush_streams() -> None:
    _fflush(None)
