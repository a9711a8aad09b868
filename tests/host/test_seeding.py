import random

import numpy as np
import torch
from torch.utils.data import DataLoader

from retrofpn_plugin.host.seeding import build_seeded_loader


class RandomSamples:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index, random.random(), np.random.random(), torch.rand(()).item()


def read_epochs(epochs, worker_count=1, seed=0):
    """Return the samples of one pass for each of `epochs`, from one persistent loader."""
    loader = DataLoader(RandomSamples(), 2, True, num_workers=worker_count, collate_fn=list, persistent_workers=True)
    passes = []
    loader = build_seeded_loader(loader, [seed], lambda: epochs[len(passes)])
    for _ in epochs:
        passes.append([sample for batch in loader for sample in batch])
    return passes


def test_batches_depend_only_on_the_seed_and_the_epoch():
    generator_state = torch.get_rng_state()
    first, second, repeated_second = read_epochs([0, 1, 1])
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert read_epochs([1], worker_count=2) == [second]

    passes = [first, second, repeated_second, *read_epochs([0], seed=1)]
    orders = {tuple(index for index, *_ in samples) for samples in passes}
    assert [sorted(order) for order in orders] == [list(range(7))] * 4
    assert len({value for samples in passes for _, *values in samples for value in values}) == 4 * 7 * 3
