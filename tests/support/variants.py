"""Changes the variants of an engine in this process, as a plugin's call would."""

import torch

from host.worker.orders import Invoke


def random_matrices(weights, seed, rank=5):
    """For every matrix that can vary."""
    seeded, matrices = torch.Generator().manual_seed(seed), {}
    for name, place in weights.places.items():
        if "embed_tokens" not in name and (sites := place.sites()):
            shapes = (rank, sites.shape[1]), (sites.shape[0], rank)
            matrices[name] = [torch.randn(s, generator=seeded) / 2 / s[1] ** 0.5 for s in shapes]
    return matrices


def call(engine, function, **arguments):
    engine.executor.invoke(Invoke(function, arguments, 60))
    engine.executor.settle(load=True)


def change(engine, function):
    engine.worker._calls.exposed["change"] = lambda: function(engine.worker._weights)
    call(engine, "change")
