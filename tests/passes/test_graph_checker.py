import pytest

from tests.passes.graphs import build, check_graph, f32


def test_a_use_before_its_definition_is_caught():
    graph = build(lambda g, x: g.Sin(g.Cos(x)), f32(2)).graph
    check_graph(graph)
    graph.remove(first := graph[0])
    graph.append(first)
    with pytest.raises(AssertionError, match="not in scope"):
        check_graph(graph)
