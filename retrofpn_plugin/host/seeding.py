"""Data loaders whose batches depend only on a seed and the epoch, and not on the epochs that the process has run.

Pointcept seeds its persistent workers once, so a resumed run repeats the first epoch's order and augmentation.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, Sampler


def derive_seed(*keys: int) -> int:
    """Hash non-negative integers to a 32-bit seed."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


def seed_cpu_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU device."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def build_seeded_loader(loader: DataLoader, keys: Sequence[int], get_epoch: Callable[[], int]) -> DataLoader:
    """Rebuild a training loader, so that its order and each sample's random numbers are reproducible.

    Args:
        loader: A loader with at least one worker, which has not started.
        keys: Non-negative integers that identify the loader, such as the run's seed and the rank.
        get_epoch: Returns the current epoch. It is called at the start of each pass.

    Returns:
        A loader with the same data set, sampler and settings. It does not use the caller's global generators.
    """
    return DataLoader(
        _SeededDataset(loader.dataset),
        batch_size=loader.batch_size,
        sampler=_SeededSampler(loader.sampler, keys, get_epoch),
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        drop_last=loader.drop_last,
        worker_init_fn=loader.worker_init_fn,
        generator=torch.Generator(),
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
    )


class _SeededIndex(NamedTuple):
    sample_index: int
    seed: int


class _SeededSampler(Sampler):
    """Shuffles by epoch, and attaches a seed to each index."""

    def __init__(self, sampler: Any, keys: Sequence[int], get_epoch: Callable[[], int]) -> None:
        self._sampler, self._keys, self._get_epoch = sampler, keys, get_epoch
        self._epoch, self._pass_index = -1, 0

    def __len__(self) -> int:
        return len(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[_SeededIndex]:
        # MultiDatasetDataloader passes over its smaller data sets several times in an epoch.
        epoch = self._get_epoch()
        self._epoch, self._pass_index = epoch, self._pass_index + 1 if epoch == self._epoch else 0
        keys = (*self._keys, epoch, self._pass_index)
        if isinstance(self._sampler, RandomSampler):
            self._sampler.generator = torch.Generator().manual_seed(derive_seed(*keys))
        for position, sample_index in enumerate(self._sampler):
            yield _SeededIndex(sample_index, derive_seed(*keys, position))


class _SeededDataset(Dataset):
    """Seeds the worker before each sample. The collate function continues from the batch's last sample."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: _SeededIndex | int) -> Any:
        if not isinstance(index, _SeededIndex):  # from a hook, such as DataCacheOperator
            return self._dataset[index]
        seed_cpu_generators(index.seed)
        return self._dataset[index.sample_index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # also during unpickling, before `_dataset` is set
            raise AttributeError(name)
        return getattr(self._dataset, name)
