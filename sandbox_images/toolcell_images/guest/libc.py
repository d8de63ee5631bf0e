"""The C functions that Python does not wrap."""

import _ctypes
from _struct import pack

_PR_SET_DUMPABLE = 4
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_UTIME_OMIT = (1 << 30) - 2


class _Int(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "i"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL
    _restype_ = _Int


_process = _ctypes.dlopen(None)  # type: ignore[arg-type]
_prctl = _Function(_ctypes.dlsym(_process, "prctl"))
_fflush = _Function(_ctypes.dlsym(_process, "fflush"))
_utimensat = _Function(_ctypes.dlsym(_process, "utimensat"))


def set_dumpable(dumpable: bool) -> None:
    """Others of the same user cannot reach a non-dumpable process's memory or descriptors."""
    if _prctl(_PR_SET_DUMPABLE, int(dumpable), 0, 0, 0):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")


def flush_streams() -> None:
    _fflush(None)


def clear_access_time(path: bytes) -> None:
    """os.utime would set the modification time too, and so could hide another process's write."""
    _utimensat(_AT_FDCWD, path, pack("4l", 0, 0, 0, _UTIME_OMIT), _AT_SYMLINK_NOFOLLOW)
