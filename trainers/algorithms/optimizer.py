"""Any torch optimizer, with a learning-rate schedule and gradient clipping."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from replaystore.store.errors import InvalidError
from replaystore.trainers.config.mistakes import suggestion
from replaystore.trainers.config.options import Config
from replaystore.trainers.config.sections import OptimizerConfig
from replaystore.trainers.config.value_types import Knots, value_at


class Optimizer:
    """What `Learner.optimizer_for` returns. An algorithm calls `minimize`, and the other methods are the run's."""

    def __init__(self, parameters: list[nn.Parameter], config: Config, lr: float | Knots) -> None:
        self._parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self._lr, self._grad_clip = lr, config.grad_clip
        self._rate = value_at(lr, 0)
        self._rate_on_device: Tensor | None = None
        kind, arguments = resolve(config.optimizer, self._parameters[0].device)
        eps = arguments.get("eps", 1e-8)
        is_plain = kind is torch.optim.Adam and {**arguments, "eps": eps} == {"fused": True, "eps": eps}
        if is_plain and _is_positive(eps) and len({(p.device, p.dtype) for p in self._parameters}) == 1:
            self._rule: _PlainAdam | _TorchRule = _PlainAdam(self._parameters, eps)
        else:
            self._rule = _TorchRule(kind, self._parameters, arguments)

    @property
    def can_be_captured(self) -> bool:
        return self._rule.can_be_captured

    def make_capturable(self) -> None:
        """For a CUDA graph, in which a number from the host would stay as it was at the capture."""
        self._rate_on_device = torch.full((), self._rate, device=self._parameters[0].device)
        self._rule.make_capturable()

    def schedule(self, steps: int) -> None:
        """Set the learning rate for what follows."""
        before, self._rate = self._rate, value_at(self._lr, steps)
        if self._rate_on_device is not None and self._rate != before:
            self._rate_on_device.fill_(self._rate)

    def minimize(self, loss: Tensor) -> None:
        """Take one step on `loss`. Only this optimizer's parameters get gradients, whatever else the loss touches."""
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward(inputs=self._parameters)
        if self._grad_clip is not None:
            gradients = [grad for parameter in self._parameters if (grad := parameter.grad) is not None]
            _clip(gradients, self._grad_clip)
        self._rule.step(loss, self._rate if self._rate_on_device is None else self._rate_on_device)

    def state(self) -> dict[int, Any]:
        return self._rule.state()

    def load_state(self, state: dict[int, Any]) -> None:
        """The moments come from the checkpoint, and the options from today's configuration."""
        self._rule.load_state({place: entry for place, entry in state.items() if place < len(self._parameters)})


def _clip(gradients: list[Tensor], most: float) -> None:
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))  # noqa: SLF001 (torch documents it)
    if not norm.is_cpu:
        torch._foreach_mul_(gradients, (most / norm).clamp(max=1))
    elif (size := float(norm)) > most:  # here it costs nothing to look, and mostly saves the work
        torch._foreach_mul_(gradients, norm.new_full((), most / size))


class _TorchRule:
    def __init__(self, kind: type[Any], parameters: list[nn.Parameter], arguments: dict[str, Any]) -> None:
        try:
            self._inner = kind(parameters, **arguments)
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            raise InvalidError(f"optimizer: {kind.__name__} refuses these options or networks: {error}") from None
        self.can_be_captured = "capturable" in self._inner.defaults

    def make_capturable(self) -> None:
        self._inner.param_groups[0]["capturable"] = True
        self.load_state(self.state())  # moves the counts of steps to the device

    def step(self, loss: Tensor, lr: float | Tensor) -> None:
        self._inner.param_groups[0]["lr"] = lr
        self._inner.step(loss.detach)  # LBFGS insists on a closure

    def state(self) -> dict[int, Any]:
        return self._inner.state_dict()["state"]

    def load_state(self, state: dict[int, Any]) -> None:
        self._inner.load_state_dict({**self._inner.state_dict(), "state": state})


class _PlainAdam:
    """The step and the state of `torch.optim.Adam(fused=True)`, through torch's kernel, for one device and dtype.

    The class takes seconds to import the compiler, and its bookkeeping is a sixth of a small network's update.
    """

    can_be_captured = True

    def __init__(self, parameters: list[nn.Parameter], eps: float) -> None:
        self._parameters, self._eps, self._taken = parameters, eps, 0
        self._one = parameters[0].new_ones(()).float()  # a plain 1 would be made a tensor for each count
        self._state = [
            {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p), "step": p.new_zeros(()).float()}
            for p in parameters
        ]

    def make_capturable(self) -> None:
        """The fused kernel keeps all its state on the device as it is."""

    @torch.no_grad()
    def step(self, loss: Tensor, lr: float | Tensor) -> None:
        pairs = zip(self._parameters, self._state, strict=True)
        rows = [(p, grad, *state.values()) for p, state in pairs if (grad := p.grad) is not None]
        weights, gradients, means, squares, counts = map(list, zip(*rows, strict=True))
        torch._foreach_add_(counts, [self._one] * len(counts))
        options: dict[str, Any] = dict(beta1=0.9, beta2=0.999, weight_decay=0.0, amsgrad=False, maximize=False)
        torch._fused_adam_(weights, gradients, means, squares, [], counts, lr=lr, eps=self._eps, **options)
        self._taken += 1
        # A dead unit's moments decay into subnormal numbers, on which some processors crawl.
        if self._taken % 64 == 0 and weights[0].is_cpu:
            for moment in (*means, *squares):
                moment.masked_fill_(moment.abs() < 1e-30, 0)

    def state(self) -> dict[int, Any]:
        return dict(enumerate(self._state))

    def load_state(self, state: dict[int, Any]) -> None:
        for place, entry in state.items():
            for name, tensor in self._state[place].items():
                tensor.copy_(entry[name])
        self._taken = max(int(entry["step"]) for entry in self._state)


def _is_positive(value: Any) -> bool:
    return isinstance(value, float) and value > 0


def _has_fused_kernel(kind: type[Any], device: torch.device) -> bool:
    """Which devices have one changes with torch's version, and torch says so only when it takes a step."""
    if kind is torch.optim.Adam or (kind is torch.optim.AdamW and device.type in ("cpu", "cuda")):  # in every version
        return True
    weight = torch.zeros(1, device=device, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    try:
        kind([weight], fused=True).step()
    except RuntimeError:
        return False
    return True


def resolve(options: OptimizerConfig, device: torch.device | None = None) -> tuple[type[Any], dict[str, Any]]:
    """The class and its arguments. The fused kernel is used wherever the class has one for the device."""
    kinds = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
    }
    if (kind := kinds.get(options.type.lower())) is None:
        hint = suggestion(options.type, [kind.__name__ for kind in kinds.values()])
        raise InvalidError(f"optimizer.type: torch.optim has no {options.type}.{hint}")
    accepted = set(inspect.signature(kind).parameters) - {"params", "lr"}
    arguments = dict(options.model_extra or {})
    for name in arguments.keys() - accepted:
        hint = " Set lr at the top level." if name == "lr" else suggestion(name, [*accepted, "type", "adam_epsilon"])
        raise InvalidError(f"optimizer.{name} is not an option of {kind.__name__}.{hint}")
    if not isinstance(betas := arguments.get("betas", [0, 0]), list) or len(betas) != 2:
        raise InvalidError("optimizer.betas takes two numbers, such as [0.9, 0.999].")
    if device and "fused" in accepted and arguments.get("fused", "foreach" not in arguments):
        if _has_fused_kernel(kind, device):
            arguments["fused"] = True
        elif "fused" in arguments:
            raise InvalidError(f"optimizer.fused: torch has no fused {kind.__name__} on {device.type}. Leave it out.")
    if kind is torch.optim.SparseAdam:
        raise InvalidError("optimizer.type: SparseAdam needs sparse gradients, and these are dense. Use Adam.")
    if kind is torch.optim.LBFGS and (arguments.setdefault("max_iter", 1) != 1 or arguments.get("line_search_fn")):
        raise InvalidError("optimizer: each batch's loss is computed once, so LBFGS takes no max_iter or line search.")
    return kind, arguments
