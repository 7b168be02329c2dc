"""The gradients of KDA's recurrence and convolution. Their tensors are laid out as in `cpu_kda`.

Autograd saves only the inputs, so both run the forward pass again. The recurrence needs its states in reverse order.
It keeps one for each chunk of tokens, and computes the others again, a chunk at a time.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .cpu_kda import mask_bytes, next_slot
from .cpu_launch import Worker, empty
from .cpu_math import ONE, ZERO, add_products, add_scaled, dot, flush_to_zero, sigmoid
from .cpu_runtime import as_f32, as_i64, as_u8, clear_floats, helper, read_floats, write_floats

CHUNK_TOKENS = 16
SPAN = 128  # A part of the convolution takes this many channels.


def delta_rule_backward(grads: Sequence[Tensor], *operands: Tensor) -> Sequence[Tensor]:
    """Return the gradients of `q, k, v, decay, beta, state`, given those of the output and of the next state."""
    batch, tokens, heads, head_dim = operands[0].shape
    inputs = [x.float().contiguous() for x in (*operands, *grads)]
    operand_grads = [empty(x.shape, torch.float32) for x in operands]
    num_chunks = -(-tokens // CHUNK_TOKENS)
    scratch_floats = (num_chunks + CHUNK_TOKENS + 1) * head_dim * head_dim + (CHUNK_TOKENS + 2) * head_dim
    delta_rule_backward_worker(batch * heads, scratch_floats, *inputs, *operand_grads, tokens, heads, head_dim)
    return operand_grads


@helper
def advance_state(old: int, new: int, k: int, v: int, decay: int, beta: np.float32, error: int, head_dim: int) -> None:
    """Write the state after one token to `new`. `error` gets `v` less what the decayed state predicts for `k`."""
    read_floats(v, 0, head_dim, error)
    for key in range(head_dim):
        add_scaled(error, -as_f32(k)[key] * as_f32(decay)[key], old + 4 * key * head_dim, head_dim)
    for key in range(head_dim):
        old_row = as_f32(old + 4 * key * head_dim)
        new_row = as_f32(new + 4 * key * head_dim)
        row_decay = as_f32(decay)[key]
        step = beta * as_f32(k)[key]
        for i in range(head_dim):
            new_row[i] = row_decay * old_row[i] + step * as_f32(error)[i]


@Worker
def delta_rule_backward_worker(
    part: int,
    num_parts: int,
    scratch: int,
    q: int,
    k: int,
    v: int,
    decay: int,
    beta: int,
    states: int,
    grad_out: int,
    grad_next_states: int,
    grad_q: int,
    grad_k: int,
    grad_v: int,
    grad_decay: int,
    grad_beta: int,
    grad_states: int,
    tokens: int,
    heads: int,
    head_dim: int,
) -> None:
    """A part is one head of one sequence.

    `scratch` holds the state before each chunk, then the CHUNK_TOKENS + 1 states around the tokens of one chunk, and
    then each of those tokens' error. An `index` is into `[batch, tokens, heads]`, and an `offset` is in bytes.
    """
    state_bytes = 4 * head_dim * head_dim
    num_chunks = (tokens + CHUNK_TOKENS - 1) // CHUNK_TOKENS
    first_index = part // heads * tokens * heads + part % heads
    checkpoints = scratch
    chunk_states = scratch + num_chunks * state_bytes
    grad_state = grad_states + part * state_bytes
    errors = chunk_states + (CHUNK_TOKENS + 1) * state_bytes
    read_floats(states + part * state_bytes, 0, head_dim * head_dim, checkpoints)
    read_floats(grad_next_states + part * state_bytes, 0, head_dim * head_dim, grad_state)

    # The first pass writes the checkpoints. Between two of them, it goes back and forth between two buffers.
    for token in range((num_chunks - 1) * CHUNK_TOKENS):
        index = first_index + token * heads
        if token % CHUNK_TOKENS:
            old = chunk_states + token % 2 * state_bytes
        else:
            old = checkpoints + token // CHUNK_TOKENS * state_bytes
        if (token + 1) % CHUNK_TOKENS:
            new = chunk_states + (token + 1) % 2 * state_bytes
        else:
            new = checkpoints + (token + 1) // CHUNK_TOKENS * state_bytes
        offset = 4 * index * head_dim
        advance_state(old, new, k + offset, v + offset, decay + offset, as_f32(beta)[index], errors, head_dim)

    for chunk in range(num_chunks - 1, -1, -1):
        count = min(CHUNK_TOKENS, tokens - chunk * CHUNK_TOKENS)
        read_floats(checkpoints + chunk * state_bytes, 0, head_dim * head_dim, chunk_states)
        for token in range(count):
            index = first_index + (chunk * CHUNK_TOKENS + token) * heads
            offset = 4 * index * head_dim
            old = chunk_states + token * state_bytes
            new = old + state_bytes
            error = errors + 4 * token * head_dim
            advance_state(old, new, k + offset, v + offset, decay + offset, as_f32(beta)[index], error, head_dim)

        for token in range(count - 1, -1, -1):
            index = first_index + (chunk * CHUNK_TOKENS + token) * heads
            offset = 4 * index * head_dim
            old = chunk_states + token * state_bytes
            error = errors + 4 * token * head_dim
            step_size = as_f32(beta)[index]

            # The output is `newᵀ q`. `grad_v` first holds the gradient of the correction `beta * error`.
            clear_floats(grad_v + offset, head_dim)
            for key in range(head_dim):
                new_row = old + state_bytes + 4 * key * head_dim
                as_f32(grad_q + offset)[key] = dot(new_row, grad_out + offset, head_dim)
                add_scaled(grad_state + 4 * key * head_dim, as_f32(q + offset)[key], grad_out + offset, head_dim)
                add_scaled(grad_v + offset, as_f32(k + offset)[key], grad_state + 4 * key * head_dim, head_dim)
            as_f32(grad_beta)[index] = dot(grad_v + offset, error, head_dim)
            for i in range(head_dim):
                as_f32(grad_v + offset)[i] *= step_size

            # `k` acts twice, in the update and in the prediction. `grad_state` becomes that of the old state.
            for key in range(head_dim):
                grad_row = as_f32(grad_state + 4 * key * head_dim)
                old_row = as_f32(old + 4 * key * head_dim)
                row_decay = as_f32(decay + offset)[key]
                row_k = as_f32(k + offset)[key]
                update_term = ZERO
                prediction_term = ZERO
                grad_row_decay = ZERO
                for i in range(head_dim):
                    grad_decayed = grad_row[i] - row_k * as_f32(grad_v + offset)[i]
                    update_term += grad_row[i] * as_f32(error)[i]
                    prediction_term += old_row[i] * as_f32(grad_v + offset)[i]
                    grad_row_decay += grad_decayed * old_row[i]
                    grad_row[i] = flush_to_zero(row_decay * grad_decayed)
                as_f32(grad_k + offset)[key] = step_size * update_term - row_decay * prediction_term
                as_f32(grad_decay + offset)[key] = grad_row_decay


def short_conv_backward(
    grads: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    history: Tensor,
    token_mask: Tensor | None,
    starts: Tensor | None,
) -> Sequence[Tensor]:
    """Return the gradients of `x`, `weight` and `history`, given those of the output and of the next history."""
    batch, tokens, channels = x.shape
    taps = weight.shape[-1]
    grad_x = empty(x.shape, x.dtype)
    grad_weight = empty((taps, channels), torch.float32)
    grad_history = empty(history.shape, torch.float32)
    float_inputs = [tensor.float().contiguous() for tensor in (weight.flatten(1).T, history, *grads)]
    masks = (mask_bytes(token_mask, batch, tokens), mask_bytes(starts, batch, tokens))
    tensors = (x.contiguous(), *float_inputs, *masks, grad_x, grad_weight, grad_history)
    num_spans = -(-channels // SPAN)
    scratch_floats = 2 * (taps + 1) * SPAN + 2 * taps
    short_conv_backward_worker(num_spans, scratch_floats, *tensors, batch, tokens, channels, taps)
    return grad_x, grad_weight.T.reshape(weight.shape), grad_history


@Worker
def short_conv_backward_worker(
    part: int,
    num_parts: int,
    scratch: int,
    x: int,
    weight: int,
    history: int,
    grad_out: int,
    grad_next_history: int,
    token_mask: int,
    starts: int,
    grad_x: int,
    grad_weight: int,
    grad_history: int,
    batch: int,
    tokens: int,
    channels: int,
    taps: int,
) -> None:
    """A part is a span of channels. `weight` and its gradient are `[taps, channels]`.

    It goes forwards, with a ring `[taps, SPAN]` of the last inputs and another of their gradients. A gradient is
    complete when its input leaves the ring. `positions` has each slot's token. Those of the history count from
    `1 - taps` to -1, and `-taps` stands for an empty slot.
    """
    left = part * SPAN
    slot_bytes = 4 * SPAN
    count = min(SPAN, channels - left)
    input_ring = scratch
    grad_ring = scratch + taps * slot_bytes
    buffer = scratch + 2 * taps * slot_bytes
    positions = as_i64(buffer + 2 * slot_bytes)
    for tap in range(taps):
        clear_floats(grad_weight + 4 * (tap * channels + left), count)

    for batch_index in range(batch):
        x_start = batch_index * tokens * channels + left
        history_end = (batch_index + 1) * (taps - 1) * channels + left
        clear_floats(scratch, 2 * taps * SPAN)
        for slot in range(taps):
            positions[slot] = slot - taps
            if slot:
                read_floats(history, history_end + positions[slot] * channels, count, input_ring + slot * slot_bytes)
        newest = taps - 1

        # One more round after the last token adds the gradient of the next history, and empties the ring.
        for token in range(tokens + 1):
            is_end = token == tokens
            for tap in range(taps - 1 if is_end else 0):
                grad_kept = grad_next_history + 4 * (history_end + (tap + 1 - taps) * channels)
                add_scaled(grad_ring + (newest + 2 + tap) % taps * slot_bytes, ONE, grad_kept, count)
            is_token = not is_end and (not token_mask or as_u8(token_mask)[batch_index * tokens + token] != 0)
            empties_ring = is_end or (starts != 0 and as_u8(starts)[batch_index * tokens + token] != 0)

            # A token pushes one input out of the ring, and padding pushes out none.
            num_leaving = taps if empties_ring else int(is_token)
            for _ in range(num_leaving):
                newest = next_slot(newest, taps)
                if positions[newest] >= 0:
                    write_floats(grad_ring + newest * slot_bytes, count, grad_x, x_start + positions[newest] * channels)
                elif positions[newest] > -taps:
                    history_start = history_end + positions[newest] * channels
                    write_floats(grad_ring + newest * slot_bytes, count, grad_history, history_start)
                positions[newest] = -taps
                clear_floats(grad_ring + newest * slot_bytes, count)
                clear_floats(input_ring + newest * slot_bytes, count)

            clear_floats(buffer, count)
            if not is_token:
                if not is_end:  # Padding gets a gradient of zero.
                    write_floats(buffer, count, grad_x, x_start + token * channels)
                continue

            # The buffer gets the convolution's sums, and then their gradient through SiLU.
            positions[newest] = token
            sums = as_f32(buffer)
            read_floats(x, x_start + token * channels, count, input_ring + newest * slot_bytes)
            for tap in range(taps):
                inputs = as_f32(input_ring + (newest + 1 + tap) % taps * slot_bytes)
                weights = as_f32(weight + 4 * (tap * channels + left))
                for i in range(count):
                    sums[i] += weights[i] * inputs[i]
            token_grad = as_f32(grad_out + 4 * (x_start + token * channels))
            for i in range(count):
                gate = sigmoid(sums[i])
                sums[i] = token_grad[i] * gate * (ONE + sums[i] * (ONE - gate))
            for tap in range(taps):
                slot = (newest + 1 + tap) % taps
                tap_offset = 4 * (tap * channels + left)
                add_products(grad_ring + slot * slot_bytes, buffer, weight + tap_offset, count)
                add_products(grad_weight + tap_offset, buffer, input_ring + slot * slot_bytes, count)
