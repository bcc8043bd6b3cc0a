"""The layers need torch and Numba alone, and none of torch's private calls."""

from importlib.metadata import packages_distributions, requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import run_python

PROGRAM = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in sys.argv[1:]:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import torch

private = {n: vars(torch._C).pop(n) for n in ("_has_storage", "_AutoDispatchBelowAutograd")}
import rankpool.ops
vars(torch._C).update(private)  # torch needs them itself

from rankpool import create_pool, functional, list_pools, parameter_groups, swap_pooling
model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.MaxPool2d(2))
swap_pooling(model, "awp")
model(torch.randn(2, 1, 8, 8)).sum().backward()
assert parameter_groups(model)[1]["params"][0].grad.abs().sum() > 0
assert all(create_pool(name, 2) is not None for name in list_pools())

x, weights = torch.randn(1, 2, 4, 4, requires_grad=True), torch.rand(4, requires_grad=True)
outputs = [functional.rank_pool2d(x, weights, 2, backend=b) for b in ("numba", "reference")]
assert "GeneratedBackward" in outputs[0].grad_fn.name()
torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, weights)) for y in outputs))
"""


def needed_by(*names):
    found = set(names)
    for requirement in (Requirement(line) for name in names for line in requires(name) or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            found |= needed_by(canonicalize_name(requirement.name))
    return found


def test_the_layers_run_on_torch_and_numba_alone():
    kept = needed_by("torch", "numba") | {"rankpool"}
    owners = {
        module: set(map(canonicalize_name, names))
        for module, names in packages_distributions().items()
    }
    absent = [module for module in owners if not owners[module] & kept and module != "nvidia"]
    assert {"lightning", "torchvision", "scipy", "yaml"} <= set(absent)
    done = run_python("-c", PROGRAM, *absent)
    assert done.returncode == 0, done.stderr
