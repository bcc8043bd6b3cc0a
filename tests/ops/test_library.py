"""The operator as a citizen of PyTorch."""

import io

import pytest
import torch
from torch import func, nn
from torch.export import Dim

from rankpool.functional import global_rank_pool2d, rank_pool2d
from rankpool.ops import exporting, library, make_window
from tests.ops.strategies import tied


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pool(x, weights, backend="numba"):
    return rank_pool2d(x, weights, 2, 2, ceil_mode=True, backend=backend)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.local = nn.Parameter(torch.randn(4))
        self.whole = nn.Parameter(torch.randn(3, 20))

    def forward(self, x):
        x = rank_pool2d(x, self.local.softmax(0), 2, 2, 1)
        return x + global_rank_pool2d(x, self.whole.softmax(1))


def with_gradients(network, x, parameters):
    out = network(x.requires_grad_())
    return out, *torch.autograd.grad(out.square().sum(), (x, *parameters))


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(channels_last):
    x = tied(2, 3, 5, 6, channels_last=channels_last).requires_grad_()
    weights = torch.randn(4, requires_grad=True)
    arguments = x, None, weights, *make_window(2, 2, ceil_mode=True), None
    torch.library.opcheck(library.pool, arguments)
    torch.library.opcheck(library.unpool, (torch.randn(2, 3, 3, 3, requires_grad=True), *arguments))


@pytest.mark.parametrize("weights_shape", [(4,), (2, 4)])
def test_first_and_second_derivatives_in_both_modes(weights_shape):
    x = torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    inputs = x, torch.randn(weights_shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(pool, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(pool, inputs, check_fwd_over_rev=True)


def test_gradient_penalty_on_ties():
    x, weights = tied(2, 3, 5, 6).requires_grad_(), torch.randn(4, requires_grad=True)

    def penalty_gradients(backend):
        (grad,) = torch.autograd.grad(pool(x, weights, backend).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, weights))

    torch.testing.assert_close(
        penalty_gradients("numba"), penalty_gradients("reference"), rtol=1e-4, atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (2, 1)])
@pytest.mark.parametrize("weights_shape", [(4,), (3, 4)])
def test_vmap_of_grad(in_dims, weights_shape):
    def batched(shape, dim):
        return torch.randn(shape if dim is None else (*shape[:dim], 5, *shape[dim:]))

    inputs = map(batched, [(2, 3, 5, 6), weights_shape], in_dims)
    x, weights = inputs

    def run(backend):
        loss = func.grad_and_value(lambda x, w: pool(x, w, backend).square().sum(), (0, 1))
        return func.vmap(loss, in_dims)(x, weights)

    torch.testing.assert_close(run("numba"), run("reference"), rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_hessian():
    x, weights = tied(1, 3, 3), torch.randn(4)

    def hessian(backend):
        return func.hessian(lambda x, w: pool(x, w, backend).sin().sum(), (0, 1))(x, weights)

    torch.testing.assert_close(hessian("numba"), hessian("reference"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(dtype):
    network, x = Network(), tied(2, 3, 9, 9, dtype=dtype)
    expected = with_gradients(network, x, network.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        actual = with_gradients(network, x, network.parameters())
    assert actual[0].dtype == dtype
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_deterministic_mode_finds_nothing_left_unwritten():
    network, x = Network(), tied(2, 3, 9, 9)
    expected = with_gradients(network, x, network.parameters())
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        actual = with_gradients(network, x, network.parameters())
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_inference_mode_leaves_nothing_behind_that_spoils_training():
    x, weights = tied(1, 2, 7, 3), torch.randn(11, requires_grad=True)
    with torch.inference_mode():
        expected = global_rank_pool2d(x, weights)
    out = global_rank_pool2d(x, weights)
    out.sum().backward()
    assert torch.equal(out, expected)
    assert weights.grad.isfinite().all()


@pytest.mark.parametrize("backend", [None, "numba"])
def test_meta_tensors(backend):
    x = torch.empty(2, 3, 9, 8, device="meta", requires_grad=True)
    out = pool(x, torch.empty(4, device="meta"), backend)
    assert out.shape == (2, 3, 5, 4)
    assert torch.autograd.grad(out.sum(), x)[0].shape == x.shape


def test_compiles_once_for_every_size():
    network = Network()
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(2, 3, 9, 11), (5, 3, 12, 8), (4, 3, 31, 31)]:
            x = tied(*shape)
            results = [with_gradients(net, x, network.parameters()) for net in (compiled, network)]
            torch.testing.assert_close(*results)


def test_inductor_has_no_decomposition_to_object_to():
    assert not torch._decomp.get_decompositions([library.pool, library.unpool])


def test_compiles_under_func_grad():
    x, weights = tied(2, 3, 5, 6), torch.randn(4)
    gradient = func.grad(lambda w: pool(x, w).square().sum())
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(weights), gradient(weights))


DYNAMIC = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)


def test_export_keeps_the_operator_and_survives_saving():
    network, file = Network(), io.BytesIO()
    program = torch.export.export(network, (tied(2, 3, 9, 11),), dynamic_shapes=DYNAMIC)
    assert exporting.pool in [node.target for node in program.graph.nodes]
    torch.export.save(program, file)
    x = tied(4, 3, 14, 7)
    torch.testing.assert_close(torch.export.load(file).module()(x), network(x))


def test_fx_traces_it_as_one_call():
    network, x = Network(), tied(2, 3, 9, 9)
    torch.testing.assert_close(torch.fx.symbolic_trace(network)(x), network(x))


def test_onnx_runtime_gives_the_same_with_standard_operators():
    onnxruntime = pytest.importorskip("onnxruntime")
    network = Network().eval()
    model = torch.onnx.export(
        network, (tied(2, 3, 9, 11),), dynamic_shapes=DYNAMIC, verbose=False
    ).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    x = tied(4, 3, 14, 7)
    x[0, 0, 3, 3] = torch.nan
    (out,) = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), network(x), equal_nan=True)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_tracing_and_its_onnx_exporter():
    onnxruntime = pytest.importorskip("onnxruntime")
    network, file, (example, x) = Network().eval(), io.BytesIO(), tied(2, 2, 3, 9, 11)
    torch.testing.assert_close(torch.jit.trace(network, example)(x), network(x))
    torch.onnx.export(network, (example,), file, input_names=["x"], dynamo=False)
    (out,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), network(x))


def test_the_operator_refuses_weights_that_it_would_misread():
    with pytest.raises(RuntimeError, match="cannot pool"):
        library.pool(tied(1, 3, 4, 4), None, torch.ones(2, 4), *make_window(2, 2), None)


@pytest.mark.gpu
def test_cuda_graph_replays_with_new_weights():
    network, x = Network().cuda(), tied(2, 3, 9, 9).cuda()
    graphed = torch.cuda.make_graphed_callables(Network().cuda(), (x.clone().requires_grad_(),))
    graphed.load_state_dict(network.state_dict())
    results = [with_gradients(net, x, net.parameters()) for net in (graphed, network)]
    torch.testing.assert_close(*results)
