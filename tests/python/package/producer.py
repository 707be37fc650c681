"""A DLPack producer and consumer for device memory, on the driver alone."""

import ctypes as c

import numpy as np


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_uint64),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Legacy(c.Structure):
    _fields_ = [("tensor", Tensor), ("context", c.c_void_p), ("deleter", Deleter)]


class Versioned(c.Structure):
    _fields_ = [
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    ]


NAMES = {Legacy: b"dltensor", Versioned: b"dltensor_versioned"}
new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)
capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
exports = {}
delete = Deleter(lambda address: exports.__delitem__(address))
# A consumer may outlive this module at exit, so the deleter and what it refers to never go.
c.pythonapi.Py_IncRef(c.py_object(delete))


class Driver:
    def __init__(self, library):
        self.library = library
        library.cudaSimCounter.restype = c.c_uint64
        self.call("cuInit", 0)
        self.use(0)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0, name

    def make(self, name, *arguments):
        made = c.c_void_p()
        self.call(name, c.byref(made), *arguments)
        return made

    def use(self, index):
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", index))

    def count(self, name):
        return self.library.cudaSimCounter(name.encode())

    def stream(self):
        return self.make("cuStreamCreate", 1).value

    def array(self, values, index=0, kind=Versioned):
        return DeviceArray(self, np.array(values, order="C"), index, kind)

    def read(self, array, stream=None, kind=Versioned):
        """Consumes `array` on `stream`, and waits for that stream alone."""
        self.use(array.__dlpack_device__()[1])
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0) if kind is Versioned else None)
        tensor = kind.from_address(capsule_pointer(capsule, NAMES[kind])).tensor
        values = np.empty(tensor.shape[: tensor.ndim], f"{'iuf'[tensor.code]}{tensor.bits // 8}")
        start, size = c.c_uint64(tensor.data + tensor.byte_offset), c.c_size_t(values.nbytes)
        if values.size:
            queue = c.c_void_p(stream)
            self.call("cuMemcpyDtoHAsync_v2", c.c_void_p(values.ctypes.data), start, size, queue)
            self.call("cuStreamSynchronize", queue)
        self.use(0)
        return values


class DeviceArray:
    """Frees its memory the moment it is dropped, which the simulator forbids under queued work."""

    OFFSET = 8

    def __init__(self, driver, values, index, kind):
        self.driver, self.values, self.index, self.kind = driver, values, index, kind
        self.streams = []
        driver.use(index)
        self.memory = driver.make("cuMemAlloc_v2", c.c_size_t(values.nbytes + self.OFFSET))
        if values.size:
            start, source = (
                c.c_uint64(self.memory.value + self.OFFSET),
                c.c_void_p(values.ctypes.data),
            )
            driver.call("cuMemcpyHtoD_v2", start, source, c.c_size_t(values.nbytes))
        driver.use(0)
        shape = (c.c_int64 * values.ndim)(*values.shape)
        code, bits = "iuf".index(values.dtype.kind), values.itemsize * 8
        self.tensor = Tensor(
            self.memory.value, (2, index), values.ndim, code, bits, 1, shape, None, self.OFFSET
        )

    def __del__(self):
        self.driver.library.cuMemFree_v2(self.memory)

    def __dlpack_device__(self):
        return 2, self.index

    def __dlpack__(self, stream=None, **newer):
        if newer.get("max_version") and self.kind is Legacy:
            raise TypeError("unexpected keyword argument")
        self.streams.append(stream)
        return new_capsule(self.export(), NAMES[self.kind], None)

    def export(self):
        """The address of a new managed tensor, which keeps this array."""
        managed = self.kind(tensor=self.tensor, deleter=delete)
        if self.kind is Versioned:
            managed.version = (1, 0)
        exports[c.addressof(managed)] = managed, self
        return c.addressof(managed)
