"""Keeps the first GPU busy until standard input closes."""

import ctypes
import sys
import threading

from gpufence_agent.probe import Cuda

KERNEL = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry spin() {
    .reg .u64 %now, %end;
    .reg .pred %early;
    mov.u64 %end, %clock64;
    add.u64 %end, %end, 100000000;
AGAIN:
    mov.u64 %now, %clock64;
    setp.lt.u64 %early, %now, %end;
    @%early bra AGAIN;
    ret;
}
"""

cuda, module, kernel = Cuda(), ctypes.c_void_p(), ctypes.c_void_p()
cuda.call("cuModuleLoadData", ctypes.byref(module), KERNEL)
cuda.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
waiting = threading.Thread(target=sys.stdin.read)
waiting.start()
print("spinning", flush=True)
while waiting.is_alive():
    cuda.call("cuLaunchKernel", kernel, 32, 1, 1, 32, 1, 1, 0, None, None, None)
    cuda.call("cuCtxSynchronize")
