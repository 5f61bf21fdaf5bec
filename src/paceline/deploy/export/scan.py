"""A sampler's steps as one loop in the graph. Unrolled, a hundred of them take minutes to export.

One step is traced between two markers. All that depends on the first marker then moves into the body of an ONNX
Scan, so what is the same in every step is computed once.
"""

from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import Tensor, nn

from paceline.policies.scan import Column

_DOMAIN = "paceline"


def mark_loop(model: nn.Module) -> None:
    """In place. The model is then good for tracing only."""
    for module in model.modules():
        if "scan" in vars(module):
            vars(module)["scan"] = _marked_scan


def _marked_scan(step: Callable[..., Tensor], x: Tensor, *columns: Column) -> Tensor:
    tensors = [torch.as_tensor(column, dtype=x.dtype) for column in columns]
    entered = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::Enter",
        [x, *tensors],
        dtypes=[x.dtype] * (1 + len(tensors)),
        shapes=[x.shape, *(tensor.shape[1:] for tensor in tensors)],
        version=1,
    )
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::Leave", [step(*entered)], dtype=x.dtype, shape=x.shape, version=1
    )


def close_loop(graph: ir.Graph) -> None:
    """Replace the markers, if there are any, and the nodes between them with a Scan."""
    if not (markers := [node for node in graph if node.domain == _DOMAIN]):
        return
    enter, leave = markers
    arguments = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in enter.outputs]
    ir.convenience.replace_all_uses_with(enter.outputs, arguments)
    varying, nodes = set(arguments), []
    for node in graph:
        if node is not leave and varying.intersection(node.inputs):
            varying.update(node.outputs)
            nodes.append(node)
    graph.remove(nodes)
    body = ir.Graph(arguments, leave.inputs, nodes=nodes, name="step")  # type: ignore[arg-type]
    loop = ir.node("Scan", enter.inputs, {"body": body, "num_scan_inputs": len(arguments) - 1})
    ir.convenience.replace_nodes_and_values(graph, leave, markers, [loop], leave.outputs, loop.outputs)
    del graph.opset_imports[_DOMAIN]
