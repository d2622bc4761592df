"""NVML's own answers, with nothing of ours in between. A call that fails gives its error's name."""

import ctypes

import pynvml

PROCESS_LISTS = {
    "compute": "nvmlDeviceGetComputeRunningProcesses",
    "mps": "nvmlDeviceGetMPSComputeRunningProcesses",
    "graphics": "nvmlDeviceGetGraphicsRunningProcesses",
}


def plain(value):
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, ctypes.Structure):
        return {name: getattr(value, name) for name, _ in value._fields_}
    return getattr(value, "__dict__", value)


def ask(function, index, *arguments):
    try:
        return plain(getattr(pynvml, function)(pynvml.nvmlDeviceGetHandleByIndex(index), *arguments))
    except (pynvml.NVMLError, AttributeError) as error:
        return repr(error)


def snapshot(index=0):
    return {
        **{name: ask(function, index) for name, function in PROCESS_LISTS.items()},
        "activity": ask("nvmlDeviceGetProcessUtilization", index, 0),
        "utilization": ask("nvmlDeviceGetUtilizationRates", index),
        "memory_v1": ask("nvmlDeviceGetMemoryInfo", index),
        "memory_v2": ask("nvmlDeviceGetMemoryInfo", index, pynvml.nvmlMemory_v2),
    }


def listed_pids():
    lists = [ask(each, index) for index in range(pynvml.nvmlDeviceGetCount()) for each in PROCESS_LISTS.values()]
    return {process["pid"] for processes in lists if isinstance(processes, list) for process in processes}
