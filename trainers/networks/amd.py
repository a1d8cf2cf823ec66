"""A dense layer's product and tanh, by faster means than torch's own on AMD's processors.

torch computes both in float32 with MKL, which leaves AVX-512 unused there. oneDNN, which comes with torch too,
multiplies in half the time. NumPy's tanh takes a tenth.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

_LEAST_MULTIPLICATIONS, _LEAST_FOR_TANH = 2**23, 2**13
"""Below these, the call costs as much as it saves."""


@functools.cache
def _is_amd_with_avx512() -> bool:
    abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and bool(abilities.get("sse4a") and abilities.get("avx512_f"))  # only AMD has SSE4a


def _is_plain_call(x: Tensor) -> bool:
    """What traces or transforms a network gets torch's own operations."""
    return (
        x.is_cpu
        and x.layout is torch.strided
        and x.dtype is torch.float32
        and _is_amd_with_avx512()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._len_torch_dispatch_stack()
        and not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
    )


def _has_values(x: Tensor) -> bool:
    """Asked before the size, which a tracer would take for a condition of its graph."""
    return type(x) is Tensor and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def gains_by_onednn(x: Tensor, weights: int) -> bool:
    """For rows `x` and a matrix of so many `weights`."""
    return _has_values(x) and x.ndim == 2 and x.shape[0] * weights >= _LEAST_MULTIPLICATIONS and _is_plain_call(x)


def gains_by_numpy(x: Tensor) -> bool:
    return _has_values(x) and x.numel() >= _LEAST_FOR_TANH and _is_plain_call(x)


def onednn_affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight + bias`, where `gains_by_onednn`. `weight` must be a view of its parameter, and not that itself."""
    return (_Affine.apply if torch.is_grad_enabled() else _multiply)(x, weight, bias)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (turned := weight.T).is_contiguous() and not weight.is_contiguous():
        turned = turned.contiguous()  # with gaps between its rows, oneDNN is hundreds of times slower
    return torch.ops.mkldnn._linear_pointwise.default(x, turned, bias, "none", [], "")


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        multiply: Any = torch.mm if torch.is_grad_enabled() else _multiply  # for a derivative of this one
        of_weight = None
        if wants_weight and torch._C._will_engine_execute_node(ctx.next_functions[1][0]):
            of_weight = multiply(x.T, gradient) if weight.is_contiguous() else multiply(gradient.T, x).T
        return multiply(gradient, weight.T) if wants_x else None, of_weight, gradient.sum(0) if wants_bias else None


class NumpyTanh(torch.autograd.Function):
    """Where `gains_by_numpy`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.from_numpy(np.tanh(x.numpy(force=True)))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(gradient, *ctx.saved_tensors)
