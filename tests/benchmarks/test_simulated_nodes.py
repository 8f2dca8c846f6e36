from benchmarks import simulated_nodes


def test_nothing_grows_with_the_square_of_the_nodes():
    small, large = (simulated_nodes.simulate(nodes) for nodes in (128, 1024))
    assert (large.step, large.fewest_copies, large.connections) == (110, 2, 8 * small.connections)
    assert large.traffic < 9 * small.traffic
    assert large.most_read_by_a_rank < 1.3 * small.most_read_by_a_rank
    assert large.most_held_by_a_node <= 4 * simulated_nodes.RANKS_PER_NODE + 1


def test_it_calls_itself_a_simulation(capsys):
    simulated_nodes.main(["--nodes=4"])
    assert "Simulation" in capsys.readouterr().out
