"""torch.distributed on simulated GPUs, with gloo standing in for NCCL.

A collective is work on the current stream, as NCCL's blocking ones are. FSDP frees a gathered weight by resizing its
storage, which the allocator does not see.
"""

import torch
import torch.distributed as dist

from .state import SimulatedError, caller, gpu

settings = {"is_nccl": False}


def check_on_host(op):
    """Raise if this op, whose tensors are all on the host, is a collective that NCCL would refuse."""
    if settings["is_nccl"] and op.func.namespace in ("c10d", "_c10d_functional") and op.name != "barrier":
        raise SimulatedError(f"NCCL cannot run {op.name} on tensors on the host, at {caller()}")


def init_process_group(backend=None, *args, device_id=None, original=dist.init_process_group, **kwargs):
    settings["is_nccl"] = backend in (None, "nccl")
    original("gloo", *args, **kwargs)


def barrier(group=None, device_ids=None):
    """torch's own would make a tensor on the accelerator, in C++."""
    (group or dist.group.WORLD).barrier().wait()


def install():
    from torch.distributed.tensor import DTensor

    DTensor.device = property(lambda tensor: tensor._local_tensor.device)  # Its wrapper is made in C++.
    torch._C._get_accelerator = lambda: torch.device("cuda")
    dist.init_process_group = init_process_group
    dist.barrier = barrier
    dist.distributed_c10d._get_object_coll_device = lambda group=None: str(gpu()) if settings["is_nccl"] else "cpu"
