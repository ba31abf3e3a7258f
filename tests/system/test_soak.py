"""A short `make soak`. It is too short to show whether memory is flat."""

import pytest

from support.soak import FATES, Soak, beside_nuisances


@pytest.mark.slow
def test_a_crowd_gets_the_answers_of_an_idle_server(tiny_checkpoint):
    soak = Soak(tiny_checkpoint(), requests=400, clients=50, pool_size=48, longest_pause=1, seed=0)
    assert soak.failures == []
    assert sum(soak.counts[fate] for fate in set(FATES)) == 400


@pytest.mark.exhaustive
def test_a_stream_keeps_its_bits_beside_clients_and_faults_that_could_stall_it(tiny_checkpoint):
    assert beside_nuisances(tiny_checkpoint()) == []
