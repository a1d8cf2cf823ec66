"""Layers that torch lacks, and stacks of layers."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaystore.trainers.networks.amd import NumpyTanh, gains_by_numpy, gains_by_onednn, onednn_affine


class Tanh(nn.Tanh):
    """torch's layer, with the faster function where there is one."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (as in Dense)
            if gains_by_numpy(x):
                return NumpyTanh.apply(x)
        return x.tanh()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "tanh": Tanh,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "linear": nn.Identity,
}

Linear = Callable[[int, int], nn.Module]


class Dense(nn.Linear):
    """torch's layer, with the faster product where there is one."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips a branch only on this test alone)
            if gains_by_onednn(x, self.in_features * self.out_features):
                return onednn_affine(x, self.weight.T, self.bias)
        return functional.linear(x, self.weight, self.bias)


class Stack(nn.Sequential):
    """Fully connected layers, each with its activation. `width` is that of the output."""

    def __init__(
        self,
        width: int,
        hiddens: Sequence[int],
        activation: str,
        linear: Linear = Dense,
        norm: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        for hidden in hiddens:
            self.extend([linear(width, hidden), *([norm(hidden)] if norm else []), ACTIVATIONS[activation]()])
            width = hidden
        self.width = width


class NoisyLinear(nn.Linear):
    """A linear layer from `inputs` to `outputs` features, with learned noise on its weights (Fortunato et al., 2018).

    The noise is factorised and Gaussian, and `sigma0` is its initial scale.
    """

    noisy: bool
    """Whether the noise is on. A policy's `set_noise` should assign it."""

    def __init__(self, inputs: int, outputs: int, sigma0: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma0 / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma0 / math.sqrt(inputs)))
        self.noisy = True

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer, with noise that is drawn anew at each call while `noisy` is true."""
        if not self.noisy:
            return super().forward(x)
        noise = torch.randn(self.in_features + self.out_features, device=x.device)
        before, after = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        return super().forward(x) + functional.linear(x * before, self.weight_sigma, self.bias_sigma) * after


class EnsembleLinear(nn.Module):
    """Independent linear layers in one batched product: (members, B, inputs) to (members, B, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        weight, bias = (self.weight, self.bias) if members is None else (self.weight[members], self.bias[members])
        if weight.shape[2] == 1:  # on a CPU, batched products with one column are several times slower than this
            return (x * weight.mT).sum(2, keepdim=True) + bias
        x = x.expand(len(weight), -1, -1)
        if gains_by_onednn(x[0], weight.shape[1] * weight.shape[2]):
            return torch.stack(list(map(onednn_affine, x, weight, bias[:, 0])))
        return torch.baddbmm(bias, x, weight)


class EnsembleLayerNorm(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        weight, bias = (self.weight, self.bias) if members is None else (self.weight[members], self.bias[members])
        return torch.addcmul(bias, functional.layer_norm(x, x.shape[-1:]), weight)


class RunningMoments(nn.Module):
    """Keeps the mean and variance of all the values of this `shape` that it has been given, to standardise others."""

    count: Tensor
    """The number of values so far."""
    mean: Tensor
    """Their mean."""
    variance: Tensor
    """Their variance."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape)))
        self.register_buffer("variance", torch.ones(tuple(shape)))

    def update(self, rows: Tensor) -> None:
        """Add a batch of values to the statistics."""
        self.count += len(rows)
        share = len(rows) / self.count
        shift, weight = rows.mean(0) - self.mean, share.float()
        self.mean += weight * shift
        self.variance.lerp_(rows.var(0, correction=0), weight).add_((share * (1 - share)).float() * shift.square())

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` standardised, and clipped to [-10, 10]. The statistics don't change."""
        return ((x - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-10, 10)
