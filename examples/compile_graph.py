"""A small compiler: a pass that rewrites a graph, and a generator of C for elementwise graphs."""

import math
from typing import Any

import keyrail as kr

C_EXPRESSIONS = {
    kr.ops.add: "{} + {}",
    kr.ops.subtract: "{} - {}",
    kr.ops.multiply: "{} * {}",
    kr.ops.divide: "{} / {}",
    kr.ops.negative: "-{}",
    kr.ops.pow: "pow({}, {})",
    kr.ops.exp: "exp({})",
    kr.ops.tanh: "tanh({})",
}


def expand_powers(graph: kr.Graph, *examples: kr.Tensor) -> kr.Graph:
    """Turns squares, cubes and fourth powers into products, by tracing an interpretation."""

    def rewrite(node: kr.Graph.Node, args: tuple[Any, ...]) -> Any:
        if node.op == kr.ops.pow and type(node.args[1]) is int and 2 <= args[1] <= 4:
            return math.prod([args[0]] * (args[1] - 1), start=args[0])
        return node.op(*args)

    return kr.make_graph(lambda *xs: graph.interpret(rewrite, *xs), "symbolic")(*examples)


def generate_c(graph: kr.Graph, name: str) -> str:
    """One loop for a graph whose values are all float64 vectors of one length."""
    inputs: tuple[Any, ...] = graph.inputs
    values = [*inputs, *(result for node in graph.nodes for result in node.results)]
    if graph.constants or {(v.dtype, v.ndim) for v in values} != {(kr.float64, 1)}:
        raise ValueError("every value has to be a float64 vector that is an input or a result")

    def operand(arg: Any) -> str:
        if isinstance(arg, (int, float)) and math.isfinite(arg):
            return f"({float(arg)!r})"
        if not isinstance(arg, kr.Graph.Value):
            raise ValueError(f"there is no C for the operand {arg}")
        return f"in_{arg.name}[i]" if arg.producer is None else str(arg.name)

    body = []
    for node in graph.nodes:
        if node.op not in C_EXPRESSIONS:
            raise ValueError(f"there is no C for {node}")
        expression = C_EXPRESSIONS[node.op].format(*map(operand, node.args))
        body.append(f"const double {node.results[0].name} = {expression};")
    body += [f"out{i}[i] = {operand(value)};" for i, value in enumerate(graph.outputs)]
    parameters = [f"const double* in_{value.name}" for value in inputs]
    parameters += [f"double* out{i}" for i in range(len(graph.outputs))]
    return "\n".join(
        [
            "#include <math.h>\n",
            f"void {name}(long n, {', '.join(parameters)}) {{",
            "  for (long i = 0; i < n; ++i) {",
            *(f"    {line}" for line in body),
            "  }\n}",
        ]
    )


def gelu_and_square(x: kr.Tensor) -> tuple[kr.Tensor, kr.Tensor]:
    return 0.5 * x * (1 + kr.tanh(0.7978845608028654 * (x + 0.044715 * x**3))), x**2


def compiled_graph() -> kr.Graph:
    example = kr.ones(8)
    graph = kr.make_graph(gelu_and_square, "symbolic")(example)
    # The cube and the square now have a product in common, which optimize finds.
    return expand_powers(graph, example).optimize()


if __name__ == "__main__":
    print(compiled_graph(), generate_c(compiled_graph(), "gelu_and_square"), sep="\n\n")
