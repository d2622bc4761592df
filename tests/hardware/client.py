"""A CUDA client. It takes one command a line, answers each with a line of JSON, and ends when its input closes."""

import ctypes
import json
import select
import sys
from dataclasses import asdict

from gpufence.errors import UnhealthyError
from gpufence.quantities import MIB
from gpufence_agent import probe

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


def say(**answer):
    print(json.dumps(answer), flush=True)


def fill(most_mib):
    """Takes memory, and keeps it, until CUDA refuses or `most_mib` is reached."""
    cuda, address, held = probe.Cuda(), ctypes.c_uint64(), 0
    for step in (256, 32, 2):
        size = ctypes.c_size_t(step * MIB)
        while held + step <= int(most_mib):
            if not cuda.call("cuMemAlloc_v2", ctypes.byref(address), size, tolerate=probe.OUT_OF_MEMORY):
                break
            held += step
    say(held_mib=held, multiprocessors=cuda.attribute(probe.MULTIPROCESSOR_COUNT))


def spin(blocks=32, threads=32):
    """Keeps the GPU busy until the next command."""
    cuda, module, kernel = probe.Cuda(), ctypes.c_void_p(), ctypes.c_void_p()
    cuda.call("cuModuleLoadData", ctypes.byref(module), KERNEL)
    cuda.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    say(spinning=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        cuda.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, None, None)
        cuda.call("cuCtxSynchronize")


def burn():
    """The same on every multiprocessor, which draws far more power."""
    spin(blocks=256, threads=1024)


def report():
    found = probe.probe()
    say(**asdict(found), problems=found.problems)


for line in sys.stdin:
    command, *arguments = line.split()
    try:
        {"fill": fill, "spin": spin, "burn": burn, "probe": report}[command](*arguments)
    except UnhealthyError as error:
        say(error=str(error))
