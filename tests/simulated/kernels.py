"""torch's two variable-length attention operators for the CPU, which refuse what the GPU's kernels refuse."""

from itertools import pairwise

import torch

from tuneline.devices.device import current_device


def check(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_row(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k):
    check(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    check(query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "the last dimension must be contiguous")
    check(cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32, "cu_seqlens must be int32")
    check(len(cu_seqlens_q) == len(cu_seqlens_k), "cu_seqlens_q and cu_seqlens_k must have the same length")
    check(query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "head_dim must be a multiple of 8, up to 256")
    # A GPU would not raise on these. It would leave part of the result unwritten.
    assert cu_seqlens_q[-1] == len(query) and cu_seqlens_k[-1] == len(key)
    assert cu_seqlens_q.diff().max() <= max_q <= len(query) and cu_seqlens_k.diff().max() <= max_k <= len(key)


def segments(query, key, value, bounds, causal, scale, left, right, dropout, seed):
    """For each: its slices, its weights and dropout factors [H, q, k], and its three inputs in fp32 [H, L, W]."""
    rng, groups = torch.Generator().manual_seed(seed), query.shape[1] // key.shape[1]
    for (a, b), (c, d) in zip(*(pairwise(edges.tolist()) for edges in bounds), strict=True):
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - ((d - c) - (b - a))
        hidden = (ahead > (0 if causal else d if right is None else right)) | (ahead < -(d if left is None else left))
        q = query[a:b].float().transpose(0, 1)
        k, v = (each[c:d].float().transpose(0, 1).repeat_interleave(groups, 0) for each in (key, value))
        weights = (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        kept = (torch.rand(weights.shape, generator=rng) >= dropout) / (1 - dropout)
        yield slice(a, b), weights, kept, q, k, v


def attend(query, *rest):
    outputs = [(weights * kept) @ v for _, weights, kept, _, _, v in segments(query, *rest)]
    return torch.cat(outputs, 1).transpose(0, 1).to(query.dtype).contiguous()


def gradients(upstream, query, key, value, bounds, causal, scale, *rest):
    parts = []
    for rows, weights, kept, q, k, v in segments(query, key, value, bounds, causal, scale, *rest):
        above = upstream[rows].float().transpose(0, 1)
        for_weights = above @ v.mT * kept
        for_scores = weights * (for_weights - (for_weights * weights).sum(-1, keepdim=True)) * scale
        shared = [
            each.unflatten(0, (key.shape[1], -1)).sum(1) for each in (for_scores.mT @ q, (weights * kept).mT @ above)
        ]
        parts.append([for_scores @ k, *shared])
    return tuple(torch.cat(each, 1).transpose(0, 1).to(query.dtype).contiguous() for each in zip(*parts, strict=True))


def draw_seed(dropout):
    return torch.randint(2**31, ()) if dropout else torch.zeros((), dtype=torch.long)


def flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **reach):
    check("flash" in current_device().kernels, "FlashAttention only supports Ampere GPUs or newer.")
    check(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    check(q.shape[-1] == v.shape[-1], "query and value must have the same head_dim")
    check_row(q, k, v, cu_q, cu_k, max_q, max_k)
    seed, window = draw_seed(dropout), (reach.get("window_size_left"), reach.get("window_size_right"))
    output = attend(q, k, v, (cu_q, cu_k), causal, scale, *window, dropout, int(seed))
    state, unused = seed.repeat(2).to(torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, torch.zeros(q.shape[1], len(q)), state, unused, q.new_zeros(0)


def flash_backward(
    upstream, q, k, v, output, sums, cu_q, cu_k, max_q, max_k, dropout, causal, state, _, *, scale, **reach
):
    window = reach.get("window_size_left"), reach.get("window_size_right")
    return gradients(upstream, q, k, v, (cu_q, cu_k), causal, scale, *window, dropout, int(state[0]))


def efficient_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask, keep=False, *, scale, window_size=None):
    device = current_device()
    check("efficient" in device.kernels, "USE_MEM_EFF_ATTENTION was not enabled for build.")
    check(q.dtype != torch.bfloat16 or device.has_bf16, "cutlassF: no kernel found to launch!")
    check(len(q) == 1 and q.shape[2] == k.shape[2] and bias is None, "one row, with as many key heads as query heads")
    check(mask or not window_size, "window_size needs a causal mask")
    check_row(q[0], k[0], v[0], cu_q, cu_k, max_q, max_k)
    seed, left = draw_seed(dropout), window_size and window_size - 1
    output = attend(q[0], k[0], v[0], (cu_q, cu_k), mask == 2, scale, left, None, dropout, int(seed))
    return output[None].clone(), torch.zeros(len(cu_q) - 1, q.shape[2], max_q * keep), seed, seed.clone(), max_q, max_k


def efficient_backward(
    upstream, q, k, v, bias, output, cu_q, cu_k, max_q, max_k, sums, dropout, seed, _, mask, __, **more
):
    check(sums.numel(), "the forward pass did not compute logsumexp")
    left = more.get("window_size") and more["window_size"] - 1
    rest = (mask == 2, more["scale"], left, None, dropout, int(seed))
    return *(each[None].clone() for each in gradients(upstream[0], q[0], k[0], v[0], (cu_q, cu_k), *rest)), None


LIBRARY = torch.library.Library("aten", "IMPL")
for _kernel in ("flash", "efficient"):
    for _direction in ("forward", "backward"):
        LIBRARY.impl(
            f"_{_kernel}_attention_{_direction}",
            lambda *a, _name=f"{_kernel}_{_direction}", **k: globals()[_name](*a, **k),
            "CPU",
        )
