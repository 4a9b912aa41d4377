import pytest

from tests.cases import in_part
from tests.graph.graphs import assert_right, random_graph


@pytest.mark.parametrize("seed", in_part(range(24), 4))
def test_an_optimized_graph_computes_what_it_means(seed):
    assert_right(random_graph(seed), tolerance=1e-4)


@pytest.mark.parametrize("seed", range(100, 103))
def test_so_does_one_that_no_pass_has_seen_on_any_width_of_vector(seed, lanes):
    graph = random_graph(seed)
    assert_right(graph, graph, tolerance=1e-4)
