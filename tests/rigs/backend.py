"""Graphs under the torch.compile back end, with an interpreter in Inductor's place."""

from rigs.pytorch import assert_close, torch, tp, tuned

tree_leaves = torch.utils._pytree.tree_leaves


class Interpreter(torch.fx.Interpreter):
    """Stands in for Inductor, whose C++ takes many seconds a graph. It keeps the promises that the back end uses."""

    def run_node(self, node):
        arguments, _ = self.fetch_args_kwargs_from_env(node)
        if "eager_input_vals" in node.meta and node.target.namespace == "tilepick":
            return node.target(*map(laid_out, arguments, node.meta["eager_input_vals"][0]))
        if node.target == torch.ops.aten.view.default:
            return torch.reshape(*arguments)
        return super().run_node(node)


def laid_out(value, like):
    if not torch.is_tensor(value) or not torch._prims_common.is_non_overlapping_and_dense_or_false(like):
        return value
    order = list(like.dim_order())
    return value.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def ours(graph):
    return [node for node in graph.nodes if getattr(node.target, "namespace", "") == "tilepick"]


def labels(problems):
    def label(problem):
        parts = [problem.op, *(f"joined{n}" for n in [problem.fields.get("joined")] if n)]
        return " ".join(
            [*parts, *(problem.fields[name] for name in ("direction", "epilogue") if name in problem.fields)]
        )

    return sorted(map(label, problems))


def check(function, inputs, expected_labels, **options):
    """With our kernels as the winners: these problems are launched, and values and strides are PyTorch's."""
    compiled = torch.compile(function, backend=tp.backend, **options)
    tuned(lambda: compiled(*inputs), inputs[0].device.type)
    got = tree_leaves(compiled(*inputs))
    assert labels(row.what for row in tp.report().rows if row.kernel for _ in range(row.calls)) == sorted(
        expected_labels
    )
    for result, wanted in zip(got, tree_leaves(function(*inputs)), strict=True):
        assert_close(result, wanted)
        assert (result.dtype, result.stride()) == (wanted.dtype, wanted.stride())
    return compiled


def halves(y):
    gate, up = y.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
