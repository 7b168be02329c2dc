"""Stand-ins for the kernels that find their tensors through a table of addresses.

They read the table when they run, as the kernels do. So a replay uses whatever the table then points to, and it is an
error if that has been freed.
"""

import functools
import math

import torch

from .buffers import buffers_at, gpu_of
from .state import SimulatedError, caller
from .work import map_leaves, queue, raw, tensors_in


def tensor_at(address, shape, dtype, device):
    start = address if address in buffers_at else max((x for x in list(buffers_at) if x <= address), default=None)
    buffer = buffers_at.get(start)
    storage = buffer and buffer.storage()
    end = address + math.prod(shape) * dtype.itemsize
    if storage is None or buffer.device != device or end > start + buffer.nbytes:
        raise SimulatedError(f"A table holds an address that is no tensor's on {device}, at {caller()}")
    whole = torch.empty(0, dtype=torch.uint8).set_(storage)
    return whole[address - start : end - start].view(dtype).view(shape)


def kda_calls(inputs, _, weights, lower_bound, eps, token_mask, addresses):
    heads = inputs[-1].shape[-1]
    channels, _, taps = weights[0].shape
    shapes = [(1, taps - 1, channels)] * 3 + [(1, heads, channels // heads, channels // heads)]
    states = [
        [
            tensor_at(address, shape, torch.float32, gpu_of(addresses))
            for address, shape in zip(row, shapes, strict=True)
        ]
        for row in addresses.T.tolist()
    ]
    # The kernel gives padding a token's output, so the state is put back afterwards in place of masking.
    is_token = [True] * len(states) if token_mask is None else token_mask.flatten().tolist()
    states = [state if flag else [part.clone() for part in state] for state, flag in zip(states, is_token, strict=True)]
    yield (inputs, states, weights, lower_bound, eps, None, None), states


def cached_rows(addresses, width, dtype):
    """Yield each sequence's slice of the batch, its cache and its mask."""
    device = gpu_of(addresses)
    for row, (address, mask_address, position) in enumerate(addresses.T.tolist()):
        cache = tensor_at(address, (1, position + 1, width), dtype, device)
        mask = tensor_at(mask_address, (1, position + 1), torch.bool, device) if mask_address else None
        yield slice(row, row + 1), cache, mask


def attention_calls(query, latent, shared_key, _, __, scale, addresses):
    for row, cache, mask in cached_rows(addresses, query.shape[-1], query.dtype):
        yield (query[row], latent[row], shared_key[row], [cache], mask, scale, None), cache


def picked_attention_calls(query, index_query, head_weights, new_parts, _, __, top_k, scale, max_keys, addresses):
    for row, cache, mask in cached_rows(addresses, sum(part.shape[-1] for part in new_parts), query.dtype):
        if cache.shape[1] > max_keys:
            raise SimulatedError(f"A cache of {cache.shape[1]} keys overruns the room for {max_keys} scores")
        new_token = query[row], index_query[row], head_weights[row], [part[row] for part in new_parts]
        yield (*new_token, [cache], mask, top_k, scale, max_keys, None), cache


# For each op, this has the arguments that a kernel never sees, and a function that gives the reference's calls, each
# with the tensors that it writes to.
BY_ADDRESS = {
    "kda_step": ([1], kda_calls),
    "attend_to_latents": ([3, 4], attention_calls),
    "attend_to_picked_latents": ([4, 5], picked_attention_calls),
}


def with_results_by_address(reference, forward, without_table):
    unseen, calls = BY_ADDRESS[reference.__name__]

    def compute(arguments, output):
        output.copy_(torch.cat([reference(*call)[0] for call, _ in calls(*arguments)]))

    def uses(arguments, output):
        found = list(calls(*arguments))
        return tensors_in((arguments, found)), tensors_in([output, *(written for _, written in found)])

    @functools.wraps(forward)
    def run(*arguments):
        if arguments[-1] is None:
            return without_table(*arguments)
        result = forward(*arguments)
        if result is not NotImplemented:
            seen = [None if index in unseen else argument for index, argument in enumerate(arguments)]
            with raw(), torch.no_grad():
                seen = map_leaves(torch.Tensor.detach, torch.Tensor, seen)
                queue(gpu_of(result[0]), compute, uses, (seen, result[0]))
        return result

    return run
