"""The operators that CUDA has as one kernel, and the CPU has in another form or not at all."""

import functools

import torch

from stand_in import DEVICE, device

_WHOLE = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
_libraries = []


def _one_launch(kernel):
    """Run `kernel` on the same memory as CPU tensors, and put its results on the device."""

    @functools.wraps(kernel)
    def launch(*arguments):
        tensors = [argument for argument in arguments if torch.is_tensor(argument)]
        (place,) = {tensor.device for tensor in tensors}
        device.variable("launches").value += 1

        def upload(result):
            copy = torch.empty_like(result, device=place)
            device.on_host(copy).copy_(result)
            return copy

        results = kernel(*(device.on_host(a) if torch.is_tensor(a) else a for a in arguments))
        return upload(results) if torch.is_tensor(results) else tuple(map(upload, results))

    return launch


def native_dropout(x, p, train):
    mask = torch.rand(x.shape, generator=device.generator) >= p
    return x * mask / (1 - p), mask


# Those of SyncBatchNorm. They refuse what CUDA's would, or would get wrong.


def _channels_last(x):
    assert x.numel(), "CUDA's kernels take no empty input"
    return x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))


def _over_rows(x):
    return x.flatten(0, -2).sum(0)


def batch_norm_stats(x, eps):
    rows = _channels_last(x)
    variance, mean = torch.var_mean(rows.flatten(0, -2).double(), 0, correction=0)
    return mean.to(rows.dtype), (variance + eps).rsqrt().to(rows.dtype)


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    assert counts.dtype == (x if running_mean is None else running_mean).dtype
    assert means.dtype == invstds.dtype == torch.promote_types(counts.dtype, torch.float32)
    mean, squares, n = 0, 0, 0
    for theirs, invstd, count in zip(means, invstds, counts, strict=True):
        share = count / (n + count)  # 0/0 if the first rank has no rows, as on CUDA.
        squares = squares + (invstd**-2 - eps) * count + (mean - theirs) ** 2 * n * share
        mean, n = mean + (theirs - mean) * share, n + int(count)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean), momentum)
        running_var.lerp_((squares / (n - 1)).to(running_var), momentum)
    return mean, (squares / n + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (_channels_last(x) - mean) * invstd
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, invstd, weight, *wanted):
    assert gradient.dtype == x.dtype and (weight is not None or not any(wanted[1:]))
    dy = _channels_last(gradient)
    sums = _over_rows(dy), _over_rows(dy * (_channels_last(x) - mean))
    own = (t.to(t.dtype if weight is None else weight.dtype) for t in (sums[1] * invstd, sums[0]))
    is_wanted = wanted[0], *wanted
    return [t if yes else t[:0] for t, yes in zip((*sums, *own), is_wanted, strict=True)]


def batch_norm_backward_elemt(gradient, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    assert counts.dtype == torch.int32 and counts.is_contiguous()
    assert sum_dy.is_contiguous() and sum_dy_xmu.is_contiguous()
    assert weight is None or weight.dtype == mean.dtype
    n = int(counts.sum())
    slope = invstd**2 * sum_dy_xmu / n
    dx = (_channels_last(gradient) - sum_dy / n - (_channels_last(x) - mean) * slope) * invstd
    return (dx if weight is None else dx * weight).movedim(-1, 1).to(x.dtype)


_KERNELS = (
    native_dropout,
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)


# The cells of recurrent layers, in parts that autograd can go through.


def _gates(gates, bias):
    return gates if bias is None else gates + bias


def _thnn_fused_lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _gates(from_input, input_bias) + _gates(from_hidden, hidden_bias)
    admit, keep, new, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _thnn_fused_gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _gates(from_input, input_bias).chunk(3, 1), _gates(from_hidden, hidden_bias).chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new.lerp(hidden, (x[1] + h[1]).sigmoid()), new


def _linear_in_autocast(*tensors):
    dtype = torch.get_autocast_dtype(DEVICE)
    with torch.autocast(DEVICE, enabled=False):
        return torch.nn.functional.linear(*(t if t is None else t.to(dtype) for t in tensors))


def register():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names())
    for name in names:
        if name.startswith("_foreach_") or name in _WHOLE:
            device.compiled().claim(name.encode())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for kernel in _KERNELS:
        library.impl(kernel.__name__, _one_launch(kernel), "PrivateUse1")
    for cell in (_thnn_fused_lstm_cell, _thnn_fused_gru_cell):
        library.impl(cell.__name__, cell, "AutogradPrivateUse1")
    library.impl("linear", _linear_in_autocast, "AutocastPrivateUse1")
    _libraries.append(others := torch.library.Library("_", "IMPL"))
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
