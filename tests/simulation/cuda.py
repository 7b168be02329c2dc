"""`torch.cuda` and `torch.accelerator` for simulated H100s."""

import _thread
import contextlib
import functools
import threading
from types import SimpleNamespace

import torch

from . import streams, work
from .allocator import Allocator, allocators
from .dispatch import SimulatedOps
from .state import gpu, lock, thread, thread_state

H100 = {
    "name": "Simulated GPU",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "shared_memory_per_block_optin": 232_448,
}


def allocator(device=None):
    with lock:
        allocators[gpu(device)].collect()
    return allocators[gpu(device)]


def use_device(device):
    return contextlib.nullcontext() if device in (None, -1) else thread_state(device_index=gpu(device).index)


def use_stream(stream):
    if stream is None:
        return contextlib.nullcontext()
    return thread_state(device_index=stream.device.index, streams=thread.streams | {stream.device: stream})


def set_device(device):
    thread.device_index = gpu(device).index


def empty_cache():
    with lock:
        for each in allocators.values():
            each.empty_cache()


def reset_peak_memory_stats(device=None):
    allocator(device).peak = allocator(device).allocated


def ignore(*args, **kwargs):
    pass


COMMON = {
    "is_available": lambda: True,
    "device_count": lambda: len(allocators),
    "current_stream": streams.current_stream,
    "synchronize": streams.synchronize,
    "empty_cache": empty_cache,
    "memory_allocated": lambda device=None: allocator(device).allocated,
    "memory_reserved": lambda device=None: allocator(device).reserved,
    "max_memory_allocated": lambda device=None: allocator(device).peak,
    "reset_peak_memory_stats": reset_peak_memory_stats,
}
CUDA = {
    "current_device": lambda: thread.device_index,
    "set_device": set_device,
    "device": use_device,
    "get_device_name": lambda device=None: H100["name"],
    "get_device_capability": lambda device=None: (H100["major"], H100["minor"]),
    "get_device_properties": lambda device=None: SimpleNamespace(**H100, total_memory=allocator(device).capacity),
    "mem_get_info": lambda device=None: (
        allocator(device).capacity - allocator(device).reserved,
        allocator(device).capacity,
    ),
    "is_bf16_supported": lambda *args, **kwargs: True,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": use_stream,
    "default_stream": streams.default_stream,
    "set_sync_debug_mode": lambda mode: streams.settings.update(waits_are_errors=mode == "error"),
    "CUDAGraph": work.Graph,
    "graph_pool_handle": work.graph_pool_handle,
    "is_current_stream_capturing": lambda: thread.capture is not None,
    "init": ignore,
    # Random numbers come from the host's generator.
    "manual_seed": ignore,
    "manual_seed_all": ignore,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state": ignore,
    "set_rng_state_all": ignore,
}
ACCELERATOR = {
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": lambda: thread.device_index,
    "set_device_index": set_device,
    "device_index": use_device,
    "get_memory_info": CUDA["mem_get_info"],
}


def also_for_cpu(setter):
    """Let CUDA's autocast reach torch's own ops, which know the tensors as the CPU's."""

    def set_both(*args):
        setter(*args)
        if args[0] == "cuda":
            setter("cpu", *args[1:])

    return set_both


def start_thread(function, args, kwargs=None, start=_thread.start_new_thread):
    """torch keeps its dispatch modes for each thread, so a new one has to enter ours."""
    return start(run_simulated, (function, *args), kwargs or {})


def start_thread_object(self, start=threading.Thread.start):
    self.run = functools.partial(run_simulated, self.run)
    start(self)


def run_simulated(function, *args, **kwargs):
    with SimulatedOps():
        function(*args, **kwargs)


def install(num_gpus, memory_bytes):
    for index in range(num_gpus):
        allocators[gpu(index)] = Allocator(gpu(index), memory_bytes)
    vars(torch.cuda).update(COMMON | CUDA)
    vars(torch.cuda.random).update({name: function for name, function in CUDA.items() if "rng" in name})
    # torch.compile needs the two modules' functions to be different objects.
    vars(torch.accelerator).update({name: functools.partial(x) for name, x in (COMMON | ACCELERATOR).items()})
    torch._C._host_emptyCache = ignore  # `torch.cuda.graph` calls it.
    _thread.start_new_thread = start_thread
    torch.set_autocast_enabled = also_for_cpu(torch.set_autocast_enabled)
    torch.set_autocast_dtype = also_for_cpu(torch.set_autocast_dtype)
    threading.Thread.start = start_thread_object
    SimulatedOps().__enter__()
