"""oneDNN's product and NumPy's tanh against torch's own, on any processor that has oneDNN."""

import pytest
import torch
from gymnasium import spaces
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from replaystore.trainers.config.reader import read_trials
from replaystore.trainers.networks import Blueprint, Critics, Trunk, amd

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
ROWS = 130


@pytest.fixture
def calls(monkeypatch):
    made, multiply = [], amd._multiply
    monkeypatch.setattr(amd, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(amd, "_multiply", lambda *arguments: made.append(1) or multiply(*arguments))
    return made


def blueprint(**options):
    torch.manual_seed(0)
    model = {"fcnet_hiddens": [250, 270], "fcnet_activation": "tanh"}
    config = read_trials({"algorithm": "sac", "model": model, **options})[0].config
    return Blueprint(config, spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,)))


def derivatives(network, output, obs):
    """The output, its slope, and the weights' gradients under a penalty on that slope."""
    (slope,) = torch.autograd.grad(output.sum(), obs, create_graph=True)
    return output, slope, *torch.autograd.grad(output.square().mean() + slope.square().mean(), [*network.parameters()])


@pytest.mark.parametrize("case", ["trunk", "twins", "some of an ensemble with layer norm"])
def test_values_and_derivatives_are_torchs(case, calls, monkeypatch):
    ensemble = {"num_critics": 4, "critic_layer_norm": True} if "ensemble" in case else {}
    network = Trunk(blueprint()) if case == "trunk" else Critics(blueprint(**ensemble), 2)
    for weights in network.parameters():
        weights.data += 0.05 * torch.randn_like(weights)
    obs = torch.randn(ROWS, 3, requires_grad=True)
    rest = () if case == "trunk" else (torch.rand(ROWS, 2), torch.tensor([3, 1]) if ensemble else None)
    fast = derivatives(network, network(obs, *rest), obs)
    assert calls
    calls.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(fast, derivatives(network, network(obs, *rest), obs), rtol=1e-3, atol=1e-4)
    assert not calls


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", [torch.clone, torch.t, lambda x: x[:, ::2], lambda x: x[:1].expand(200, -1)])
def test_tanh_is_as_exact_as_float32_allows(calls, layout):
    x = torch.randn(200, 100, generator=torch.Generator().manual_seed(0)) * torch.logspace(-30, 3, 100)
    x[0, :5] = torch.tensor([0, 1e-42, torch.inf, -torch.inf, torch.nan])
    x = layout(x).requires_grad_()
    y = Trunk(blueprint()).layers[1](x)
    assert "NumpyTanh" in y.grad_fn.name()
    torch.testing.assert_close(y.double(), x.double().tanh(), rtol=3e-7, atol=1e-38, equal_nan=True)
    slopes = [torch.autograd.grad(each.sum(), x) for each in (y, x.tanh())]
    torch.testing.assert_close(*slopes, rtol=0, atol=1e-6, equal_nan=True)


def test_no_gradient_is_computed_for_weights_that_want_none(calls):
    critics, action = Critics(blueprint(), 2), torch.rand(ROWS, 2, requires_grad=True)
    critics(torch.randn(ROWS, 3), action).sum().backward(inputs=[action])
    assert len(calls) == 4  # for each critic, one forwards and one back


def test_a_weights_gradient_has_torchs_derivative_in_the_input(calls):
    layer = Trunk(blueprint()).layers[2]
    x, upstream = torch.randn(ROWS, 250, requires_grad=True), torch.randn(ROWS, 270)
    (gradient,) = torch.autograd.grad(layer(x), layer.weight, upstream, create_graph=True)
    assert calls
    expected = torch.autograd.grad((upstream.T @ x).square().mean(), x)
    torch.testing.assert_close(torch.autograd.grad(gradient.square().mean(), x), expected)


@pytest.mark.parametrize("kind", ["sliced", "overlapping", "expanded", "sparse"])
def test_inputs_of_any_layout(kind, calls):
    layer = Trunk(blueprint()).layers[2]
    x = {
        "sliced": torch.randn(ROWS, 4, 250)[:, -1],
        "overlapping": torch.randn(ROWS + 249).unfold(0, 250, 1),
        "expanded": torch.randn(250).expand(ROWS, -1),
        "sparse": torch.randn(ROWS, 250).relu().to_sparse(),
    }[kind]
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.to_dense().sum(0).expand(270, -1), rtol=1e-4, atol=1e-3)


def test_a_critics_layers_keep_their_hooks(calls):
    critics = Critics(blueprint(), 2)
    layer = torch.nn.utils.spectral_norm(critics.layers[2])
    critics(torch.randn(ROWS, 3), torch.rand(ROWS, 2)).sum().backward()
    assert calls and layer.weight_orig.grad.any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_traces_or_transforms_a_network_gets_torchs_product(calls):
    layers, x = Trunk(blueprint()).layers, torch.randn(ROWS, 3)
    expected = layers(x)
    calls.clear()
    torch.testing.assert_close(torch.jit.trace(layers, x, check_trace=False)(x), expected)
    torch.testing.assert_close(torch.jit.script(layers)(x), expected)
    torch.testing.assert_close(torch.export.export(layers, (x,)).module()(x), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(layers)(x), expected)
    torch.testing.assert_close(make_fx(layers)(torch.zeros_like(x))(x), expected)
    torch.testing.assert_close(torch.func.vmap(layers)(x[None])[0], expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layers(forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, torch.func.jvp(layers, (x,), (x,))[1])
    with torch.autocast("cpu"):
        assert layers(x).dtype == torch.bfloat16
    assert not calls
