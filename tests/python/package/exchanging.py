"""A framework with DLPack's C exchange table, as torch has, whose arrays are on the simulator."""

import ctypes as c

import numpy as np
from producer import DeviceArray, Tensor, Versioned, new_capsule

Managed = c.POINTER(Versioned)
SetError = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p, c.c_char_p)
FUNCTIONS = {
    "allocate": c.CFUNCTYPE(c.c_int, c.POINTER(Tensor), c.POINTER(Managed), c.c_void_p, SetError),
    "from_object": c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(Managed)),
    "to_object": c.PYFUNCTYPE(c.c_int, Managed, c.POINTER(c.c_void_p)),
    "describe": c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(Tensor)),
    "current_stream": c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.POINTER(c.c_void_p)),
}
CAPSULE_NAME = b"dlpack_exchange_api"


class Table(c.Structure):
    _fields_ = [("version", c.c_uint32 * 2), ("older", c.c_void_p), *FUNCTIONS.items()]


class Framework:
    """`Array` is its type. It counts what it allocates, and has one current `stream`."""

    def __init__(self, driver, *, describes=True):
        self.driver, self.stream, self.allocated, self.is_full = driver, None, [], False
        table = Table((1, 3), None, *(kind(getattr(self, n)) for n, kind in FUNCTIONS.items()))
        if not describes:
            table.describe = FUNCTIONS["describe"]()
        # A consumer of version 1 must find its table behind one that it does not know.
        newer = Table((2, 0), c.addressof(table))
        # DLPack has a table last as long as the process.
        c.pythonapi.Py_IncRef(c.py_object((table, newer)))
        capsule = new_capsule(c.addressof(newer), CAPSULE_NAME, None)
        self.Array = type("Array", (DeviceArray,), {"__dlpack_c_exchange_api__": capsule})

    def array(self, values, index=0):
        return self.Array(self.driver, np.array(values, order="C"), index, Versioned)

    def read(self, array):
        return self.driver.read(array, self.stream)

    def allocate(self, wanted, out, context, set_error):
        if self.is_full:
            set_error(context, b"MemoryError", b"the framework's memory is full")
            return -1
        tensor = wanted[0]
        dtype = f"{'iuf'[tensor.code]}{tensor.bits // 8}"
        array = self.array(np.zeros(tensor.shape[: tensor.ndim], dtype), tensor.device[1])
        self.allocated.append(array)
        return self.from_object(array, out)

    def from_object(self, array, out):
        out[0] = c.cast(array.export(), Managed)
        return 0

    def to_object(self, managed, out):
        """Only what `allocate` gave comes back, so results in the library's memory would fail."""
        array = next(a for a in self.allocated if a.memory.value == managed[0].tensor.data)
        managed[0].deleter(c.cast(managed, c.c_void_p))
        c.pythonapi.Py_IncRef(c.py_object(array))
        out[0] = id(array)
        return 0

    def describe(self, array, out):
        out[0] = array.tensor
        return 0

    def current_stream(self, kind, index, out):
        out[0] = self.stream
        return 0
