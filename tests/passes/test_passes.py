"""The FX pass by itself: graph in, graph out."""

import copy
import sys

import pytest
import torch
from support import RAGGED, adamw, adamw_inputs, assert_same, has_reason, lists, tensors
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.ir.body import Map
from foreach_backend.passes import fuse_graph
from foreach_backend.passes.emit.admission import admit
from foreach_backend.passes.emit.fused_call import launch


def traced(loop, *inputs):
    """Dynamo's graph, and its inputs."""
    found = []
    torch.compile(loop, backend=lambda *graph: found.extend(graph) or (lambda *_: ()), fullgraph=True)(*inputs)
    return found


def fused_calls(module):
    return [getattr(module, node.args[0].target) for node in module.graph.nodes if node.target is launch]


def other_calls(module):
    return [node for node in module.graph.nodes if node.op.startswith("call_") and node.target not in (launch, admit)]


def axpy(ps, gs):
    for p, g in zip(ps, gs):
        p.sub_(g * 0.5)


def test_a_loop_becomes_one_node_and_the_original_is_untouched():
    module, _ = traced(axpy, *lists(2)())
    before = module.code
    rewritten = fuse_graph(module)
    rewritten.graph.lint()
    (call,) = fused_calls(rewritten)
    assert (len(call.members), call.request.ops) == (len(RAGGED), ("mul", "sub"))
    assert not other_calls(rewritten) and call.native is None and module.code == before
    assert "fused_mul_sub" in rewritten.print_readable(print_output=False)


@pytest.mark.parametrize("run", ["call", "copy", "interpreter", "after dead code removal"])
def test_the_result_runs(run):
    inputs = adamw_inputs()()
    want = copy.deepcopy(inputs)
    flat = [x for xs in inputs for x in xs]
    module = make_fx(lambda *xs: adamw(*(xs[i : i + 6] for i in range(0, 24, 6))), tracing_mode="fake")(*flat)
    rewritten = fuse_graph(module)
    if run == "after dead code removal":
        rewritten.graph.eliminate_dead_code()
        rewritten.recompile()
    runner = {"copy": copy.deepcopy(rewritten), "interpreter": torch.fx.Interpreter(rewritten).run}.get(run, rewritten)
    with fb.explain() as report:
        runner(*flat)
    adamw(*want)
    assert_same(inputs, want, exact=False)
    assert (report.launches, report.unfused_ops) == (1, 0)


def test_a_graph_that_dynamo_made_for_another_backend():
    module, inputs = traced(adamw, *adamw_inputs()())
    want = copy.deepcopy(inputs)
    with fb.explain() as report:
        fuse_graph(module)(*inputs)
    module(*want)
    assert_same(inputs, want, exact=False)
    assert (report.launches, report.unfused_ops) == (1, 0)


def test_a_graph_without_types_needs_inputs():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, a, b):
            return self.linear(a * 2 + 1) * self.linear.bias, b * 2 + 1

    module, inputs = torch.fx.symbolic_trace(Net()), tensors([(4,), (7,)])
    with pytest.raises(ValueError, match="example_inputs"):
        fuse_graph(module)
    rewritten = fuse_graph(module, inputs)
    assert_same(rewritten(*inputs), module(*inputs))
    assert len(fused_calls(rewritten)) >= 2
    for other in (tensors([(4,), (9,)]), [inputs[0], inputs[1].double()]):
        assert_same(rewritten(*other), module(*other))


def test_iterations_that_depend_on_each_other_are_not_one_group():
    def loop(ps):
        for earlier, p in [ps[i : i + 2] for i in range(3)]:
            p.add_(earlier.t())

    calls = fused_calls(fuse_graph(traced(loop, tensors([(3, 3)] * 4))[0]))
    assert [len(call.members) for call in calls] == [1, 1, 1]


def test_plain_ops_are_gathered_between_groups():
    def loop(ps):
        for p in ps:
            p.add_(p.mul_(2).cumsum(0))

    rewritten = fuse_graph(traced(loop, tensors())[0])
    order = [node.target for node in rewritten.graph.nodes if node.target in (launch, "cumsum")]
    assert order == [launch, *["cumsum"] * len(RAGGED), launch]


def test_cuda_graphs_are_rewritten_per_device_without_a_gpu():
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"x{i}") for i in range(7)]
    graph.output([graph.call_function(torch.ops.aten.mul.Tensor, (x, inputs[6])) for x in inputs[:6]])
    with FakeTensorMode():
        values = [torch.empty(5, device=device) for device in ["cpu", "cuda:0", "cuda:1"] * 2] + [torch.empty(())]
    for node, value in zip(graph.nodes, values + values[:6]):
        node.meta["val"] = value
    for node in list(graph.nodes)[7:13]:
        with values[0].fake_mode:
            node.meta["val"] = torch.empty(5, device=node.meta["val"].device)
    calls = fused_calls(fuse_graph(torch.fx.GraphModule({}, graph)))
    maps = {str(call.request.device): call.request.body.operands[1].map for call in calls}
    assert maps == {"cpu": Map.STRIDED, "cuda:0": Map.HOST, "cuda:1": Map.HOST}
    assert [len(call.members) for call in calls] == [2, 2, 2]


def test_other_devices_are_left_alone_with_a_reason():
    with fb.explain() as report:
        torch.compile(axpy, backend="foreach")(*lists(2, device="meta")())
    assert report.launches == 0 and has_reason(report, reasons.UNSUPPORTED_DEVICE, "meta")


def test_the_work_grows_linearly():
    def python_calls(count):
        def loop(gs):
            scale = 1 / torch.stack([g.norm() for g in gs]).norm()
            for g in gs:
                g.mul_(scale)

        module, calls = make_fx(loop, tracing_mode="fake")(tensors([(3,)] * count)), []
        sys.setprofile(lambda *event: calls.append(None))
        try:
            fuse_graph(module)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert python_calls(400) < 4.2 * python_calls(100)
