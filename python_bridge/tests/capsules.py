"""DLPack's structs through ctypes: a producer that can say anything, and a bare consumer."""

import ctypes as c


class DLTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", DLTensor), ("context", c.c_void_p), ("deleter", c.c_void_p))


class Versioned(c.Structure):
    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("context", c.c_void_p),
        ("deleter", c.c_void_p),
        ("flags", c.c_uint64),
        ("tensor", DLTensor),
    )


READ_ONLY, IS_COPIED = 1, 2
STRUCTS = {b"dltensor": Legacy, b"dltensor_versioned": Versioned}
USED = {name: b"used_" + name for name in STRUCTS}  # A capsule only points to its name.


def _python(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


name_of = _python("PyCapsule_GetName", c.c_char_p, c.py_object)
new_capsule = _python("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
_pointer = _python("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
_rename = _python("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)


def peek(capsule):
    """The struct in a capsule. It keeps the capsule alive."""
    name = name_of(capsule)
    managed = STRUCTS[name].from_address(_pointer(capsule, name))
    managed.capsule = capsule
    return managed


def consume(capsule):
    """Takes the struct out of a capsule. The caller has to run its deleter."""
    managed = peek(capsule)
    _rename(capsule, USED[name_of(capsule)])
    return managed


def delete_on_bare_thread(managed, hold_gil=False):
    """Runs the deleter on a thread that Python has never heard of, and waits for it."""
    libc = (c.PyDLL if hold_gil else c.CDLL)(None)
    thread = c.c_ulong()
    deleter = c.c_void_p(managed.deleter)
    assert libc.pthread_create(c.byref(thread), None, deleter, c.byref(managed)) == 0
    assert libc.pthread_join(thread, None) == 0


def _sizes(values):
    return None if values is None else (c.c_int64 * len(values))(*values)


class Producer:
    """Offers the doubles 0 to 15, and counts the calls of its deleter."""

    def __init__(self, shape=(4,), strides=None, *, major=1, flags=0, deleter=True, **fields):
        self.memory = (c.c_double * 16)(*range(16))
        self.deletions = 0
        self._deleter = c.CFUNCTYPE(None, c.c_void_p)(self._delete)
        self.managed = Versioned(major=major, flags=flags) if major else Legacy()
        self.managed.deleter = c.cast(self._deleter, c.c_void_p) if deleter else None
        self._sizes = _sizes(shape), _sizes(strides)
        tensor = self.managed.tensor
        tensor.shape, tensor.strides = self._sizes
        defaults = {"data": c.addressof(self.memory), "device_type": 1, "ndim": len(shape or ())}
        for field, value in (defaults | {"code": 2, "bits": 64, "lanes": 1} | fields).items():
            setattr(tensor, field, value)
        self._name = next(name for name in STRUCTS if isinstance(self.managed, STRUCTS[name]))
        self.capsule = new_capsule(c.addressof(self.managed), self._name, None)

    def _delete(self, pointer):
        self.deletions += 1

    def __dlpack__(self, **keywords):
        self.keywords = keywords
        return self.capsule
