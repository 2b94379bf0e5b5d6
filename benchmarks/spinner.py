"""A stand-in for a collective: a kernel on a stream of its own that waits for a flag."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

BLOCKS, THREADS = 8, 512

# Word 0 ends the wait, and each block sets a word of its own to 1 as it starts and 2 as it ends.
# The words are in the host's memory, and polling them without a pause slows every launch.
_PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.entry spin(.param .u64 words, .param .u64 nanoseconds) {
  .reg .u64 flag, own, deadline, now;
  .reg .u32 word;
  .reg .pred waits;
  ld.param.u64 flag, [words];
  ld.param.u64 deadline, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 deadline, deadline, now;
  mov.u32 word, %ctaid.x;
  mad.wide.u32 own, word, 4, flag;
  st.volatile.u32 [own + 4], 1;
  mov.u32 word, %tid.x;
  setp.ne.u32 waits, word, 0;
  @waits bra done;
again:
  nanosleep.u32 20000;
  ld.volatile.u32 word, [flag];
  mov.u64 now, %globaltimer;
  setp.eq.u32 waits, word, 0;
  setp.lt.and.u64 waits, now, deadline, waits;
  @waits bra again;
  st.volatile.u32 [own + 4], 2;
done:
  bar.sync 0;
}
"""
_NON_BLOCKING, _MAPPED = 1, 2


class Spinner:
    """On the first GPU, in the context that JAX uses."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        context, module, self._kernel, self._stream, self._address = (
            ctypes.c_void_p() for _ in range(5)
        )
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuModuleLoadData", ctypes.byref(module), _PTX)
        self._call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"spin")
        self._call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)
        words = ctypes.c_uint32 * (1 + BLOCKS)
        size = ctypes.c_size_t(ctypes.sizeof(words))
        self._call("cuMemHostAlloc", ctypes.byref(self._address), size, _MAPPED)
        self._words = ctypes.cast(self._address, ctypes.POINTER(words)).contents

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with the driver's error {status}")

    @contextlib.contextmanager
    def spinning(self, seconds: float) -> Iterator[Callable[[], bool]]:
        """Spins until the block ends, or for `seconds`. Yields a test of whether it still does."""
        self._words[:] = [0] * (1 + BLOCKS)
        values = self._address, ctypes.c_uint64(int(seconds * 1e9))
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        shape = (BLOCKS, 1, 1, THREADS, 1, 1, 0)
        self._call("cuLaunchKernel", self._kernel, *shape, self._stream, arguments, None)
        try:
            while not all(self._words[1:]):
                pass
            yield lambda: 2 not in self._words[1:]
        finally:
            self._words[0] = 1
            self._call("cuStreamSynchronize", self._stream)
