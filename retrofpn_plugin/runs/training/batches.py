"""Seeded, augmented training batches on the default device."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from ...data.hyperparameters import DEMO_HYPERPARAMETERS
from ...data.preprocessing import Preprocessing, Sample, collate_samples
from ...data.scenes import Dataset
from ...data.shapes import Shapes, sample_dropout_rows
from ...data.synthetic.scenes import make_z_rotation
from ...utils.device import get_default_device
from .loop import Batch

SCENE_CACHE_SIZE = 64
SHAPE_BATCH_SIZE = 32
MAX_DROPOUT_RATIO = 0.875
# The second entry of a classification run's NumPy seeds, which makes its random streams independent.
SHUFFLE_STREAM, AUGMENTATION_STREAM, VOTING_STREAM = range(3)


def generate_crop_batches(dataset: Dataset, preprocessing: Preprocessing, seed: int) -> Iterator[Batch]:
    """Yield an infinite sequence of batches of randomly rotated, mirrored and scaled spherical crops.

    Args:
        dataset: Its training scenes are sampled with replacement.
        preprocessing: Applied to a whole scene before it is cropped.
        seed: Determines the sequence, independently of any global random state.

    Yields:
        `coord` [N, 3], `feat` [N, C], `segment` [N] and `offset` [B], in Pointcept's format.
    """
    rng = np.random.default_rng(seed)

    @functools.lru_cache(SCENE_CACHE_SIZE)
    def load_sample(scene_index: int) -> Sample:
        return preprocessing(dataset.train[scene_index]())[0]

    while True:
        crops = []
        for _ in range(DEMO_HYPERPARAMETERS.batch_size):
            sample = load_sample(int(rng.integers(len(dataset.train))))
            crop = _sample_crop(sample, DEMO_HYPERPARAMETERS.crop_points, rng)
            crops.append(_augment_crop(crop, preprocessing, rng))
        yield collate_samples(crops, get_default_device())


def _sample_crop(sample: Sample, max_point_count: int, rng: np.random.Generator) -> Sample:
    """Return a copy of the `max_point_count` points nearest to a random point, which becomes the origin."""
    coord = sample.coord - sample.coord[rng.integers(len(sample.coord))]
    partition = np.argpartition(np.square(coord).sum(1), min(max_point_count, len(coord) - 1))
    rows = np.sort(partition[:max_point_count])
    return Sample(coord[rows], sample.feat[rows], sample.segment[rows])


def _augment_crop(crop: Sample, preprocessing: Preprocessing, rng: np.random.Generator) -> Sample:
    """Rotate about z, mirror in x and scale. Normals in `crop.feat` are transformed in place."""
    transform = make_z_rotation(rng.uniform(0, 2 * np.pi)) * (rng.choice([-1, 1]), 1, 1)
    if "normal" in preprocessing.features:
        normal_columns = preprocessing.get_feature_columns("normal")
        crop.feat[:, normal_columns] = crop.feat[:, normal_columns] @ transform
    coord = crop.coord @ transform * rng.uniform(0.9, 1.1)
    return crop._replace(coord=coord.astype(np.float32))


def count_steps_per_epoch(shapes: Shapes) -> int:
    """Return the number of full batches in `shapes`, or 1 if there is only a partial batch."""
    return max(1, len(shapes.points) // SHAPE_BATCH_SIZE)


def generate_shape_batches(shapes: Shapes, seed: int, first_step: int) -> Iterator[Batch]:
    """Yield an infinite sequence of batches with point dropout, anisotropic scaling and translation.

    Each batch depends only on `seed` and its step index. Before each, torch's global generator is reseeded from
    the same two values, so that the network's dropout is also reproduced when a run resumes.

    Args:
        shapes: The training split, shuffled once per epoch.
        seed: The run's seed.
        first_step: The step index of the first batch.

    Yields:
        `points` [B, N, 3] and `category` [B].
    """
    steps_per_epoch, device = count_steps_per_epoch(shapes), get_default_device()
    for step in itertools.count(first_step):
        epoch, batch_index = divmod(step, steps_per_epoch)
        permutation = np.random.default_rng([seed, SHUFFLE_STREAM, epoch]).permutation(len(shapes.points))
        shape_indices = permutation[batch_index * SHAPE_BATCH_SIZE : (batch_index + 1) * SHAPE_BATCH_SIZE]
        rng = np.random.default_rng([seed, AUGMENTATION_STREAM, step])
        torch.manual_seed(int(rng.integers(2**62)))
        points = _augment_shapes(shapes.points[shape_indices], rng)
        yield dict(
            points=torch.from_numpy(points).to(device).float(),
            category=torch.from_numpy(shapes.category[shape_indices]).to(device),
        )


def _augment_shapes(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle, drop out, scale and translate the points [B, N, 3] of each shape."""
    shape_count, point_count, _ = points.shape
    points = np.stack(
        [rng.permutation(cloud)[sample_dropout_rows(point_count, MAX_DROPOUT_RATIO, rng)] for cloud in points]
    )
    scale = rng.uniform(2 / 3, 3 / 2, (shape_count, 1, 3))
    translation = rng.uniform(-0.2, 0.2, (shape_count, 1, 3))
    return points * scale + translation
