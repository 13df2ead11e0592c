"""Derivatives that the model takes are exported, or refused where autograd cannot follow."""

import pytest
import torch
from torch.autograd import forward_ad, functional

import fx2onnx
from tests.support import ROWS, check, net


def check_rows(function):
    torch.manual_seed(0)
    calls = [torch.randn(n, 3) + shift for n, shift in ((4, 2), (1, -2), (3, -2))]
    return check(function, *calls, dynamic_shapes=(ROWS,), atol=1e-4)


def cubes(v):
    return (v**3).sum()


def waves(v):
    return v.sin() * v.sum()


def by_sign(v):
    return v * 2 if v.mean() > 0 else v * v


def tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).sin()).tangent


def of_a_new_leaf(x):
    with torch.enable_grad():
        leaf = torch.tensor(2.0, requires_grad=True)
        return torch.autograd.grad((x * leaf * leaf).sum(), leaf)


def asks_for_a_history(x):
    with torch.enable_grad():
        y = x.detach().requires_grad_() * 2
    return x * y.requires_grad + (y.grad_fn is None) + 2 * y.is_leaf


DERIVATIVES = {
    "jacobian": lambda x: functional.jacobian(waves, x[0]),
    "hessian": lambda x: functional.hessian(cubes, x[0]),
    "vjp": lambda x: functional.vjp(waves, x, x),
    "jvp": lambda x: functional.jvp(waves, x, x),
    "vhp": lambda x: functional.vhp(cubes, x, x),
    "hvp": lambda x: functional.hvp(cubes, x, x),
    "func.grad": lambda x: torch.func.grad(cubes)(x),
    "func.jacrev": lambda x: torch.func.jacrev(waves)(x[0]),
    "forward mode": tangent,
    "new leaf": of_a_new_leaf,
    "history": asks_for_a_history,
    "through contiguous": lambda x: functional.vjp(lambda v: v.T.contiguous().T + v, x, x),
    "before a branch": lambda x: by_sign(functional.vjp(waves, x, x, create_graph=True)[1]),
    "after a branch": lambda x: functional.vjp(waves, by_sign(x), x),
    "beside a branch": lambda x: (functional.vjp(waves, x, x), by_sign(x)),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives(name):
    check_rows(DERIVATIVES[name])


def in_a_loop(v):
    total = v
    for row in v:
        total = total * row
    return total + v


def written_in_a_branch(v):
    y = v * 1
    if v.mean() > 0:
        y *= 2
    return y


@pytest.mark.parametrize("inner", [by_sign, lambda v: by_sign(v) + v, in_a_loop, written_in_a_branch])
def test_a_derivative_through_control_flow_is_refused(inner):
    with pytest.raises(fx2onnx.CaptureError, match="derivative is taken through"):
        check_rows(lambda x: functional.vjp(inner, x, x))


def test_a_branch_inside_a_transform_is_refused():
    with pytest.raises(fx2onnx.CaptureError, match=r"torch\.func transform"):
        check_rows(lambda x: torch.func.grad(lambda v: by_sign(v).sum())(x))


def through_a_hook(self, x):
    with torch.enable_grad():
        features, kept = self.a(x), []
        features.register_hook(lambda gradient: kept.append(gradient * torch.tensor(len(x))))
        self.a.weight.register_hook(lambda gradient: None)
        self.b(features.tanh()).sum().backward()
    return kept[0]


def retained(self, x):
    with torch.enable_grad():
        features = self.a(x)
        features.retain_grad()
        y = self.b(features.tanh())
        y.backward(y, retain_graph=True)
        torch.autograd.backward([y.sum()])
    return features.grad


def of_the_input(self, x):
    with torch.enable_grad():
        self.b.requires_grad_(False)
        x = x.detach().requires_grad_()
        for _ in range(2):
            self.a(x).sin().sum().backward(inputs=x)
        twice = x.grad.clone()
        x.grad.zero_()
        self.b(x).sum().backward()
    return twice, x.grad


def of_the_weights(self, x):
    self.zero_grad()
    with torch.enable_grad():
        self.b(self.a(x).tanh()).sum().backward()
    return self.a.weight.grad, self.b.bias.grad


def through_a_module_hook(self, x):
    kept = []
    handle = self.b.register_full_backward_hook(lambda module, of_inputs, _: kept.extend(of_inputs))
    with torch.enable_grad():
        self.b(self.a(x)).sin().sum().backward()
    handle.remove()
    return kept[0]


def two_layers(forward):
    torch.manual_seed(0)
    return net(forward, a=torch.nn.Linear(3, 3), b=torch.nn.Linear(3, 2))


@pytest.mark.parametrize(
    "forward", [through_a_hook, retained, of_the_input, of_the_weights, through_a_module_hook]
)
def test_backward_leaves_the_model_as_it_was(forward):
    model = two_layers(forward)
    model.a.weight.grad = gradient = torch.ones(3, 3)
    check_rows(model).verify()
    assert model.a.weight.grad is gradient and gradient.eq(1).all()
    assert sum(p.grad is not None for p in model.parameters()) == 1
    assert all(p.requires_grad and not p._backward_hooks for p in model.parameters())


def test_an_example_that_requires_a_gradient():
    x = torch.linspace(0, 1, 3).requires_grad_()
    program = fx2onnx.export(lambda x: torch.autograd.grad(cubes(x), x), (x,), verify=True)
    torch.testing.assert_close(program(torch.ones(3))[0], torch.full((3,), 3.0))


def test_a_gradient_that_grows_from_call_to_call_is_warned_of():
    def forward(self, x):
        with torch.enable_grad():
            self.a(x).sum().backward()
        return self.a.weight.grad

    with pytest.warns(fx2onnx.ExportWarning, match="zero_grad"):
        check_rows(two_layers(forward))


def test_a_gradient_that_is_stored_in_a_loop_is_refused():
    def forward(self, x):
        with torch.enable_grad():
            leaf = torch.ones(3, requires_grad=True)
            for row in x:
                (row * leaf).sum().backward()
        return leaf.grad

    with pytest.raises(fx2onnx.CaptureError, match=r"torch\.autograd\.grad"):
        check_rows(two_layers(forward))
