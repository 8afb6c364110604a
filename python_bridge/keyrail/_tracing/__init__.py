"""Recording a function as a graph, and guarding what it reads from Python."""
