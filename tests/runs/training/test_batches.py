import itertools

import numpy as np
import torch

from retrofpn_plugin.data.hyperparameters import DEMO_HYPERPARAMETERS
from retrofpn_plugin.data.preprocessing import Preprocessing
from retrofpn_plugin.data.scenes import Dataset, Scene
from retrofpn_plugin.data.shapes import Shapes
from retrofpn_plugin.runs.training.batches import generate_crop_batches, generate_shape_batches


def make_plane_dataset():
    """Return a data set of one scene: 10,000 points on the plane x = 0, with their normals."""
    coord = np.mgrid[:1, :100, :100].reshape(3, -1).T.astype(float)
    scene = Scene("plane", coord, np.zeros(len(coord), int), dict(normal=np.tile([1.0, 0, 0], (len(coord), 1))))
    return Dataset("plane", [lambda: scene], [], ["wall"], [0], ("constant", "normal"))


def take_crop_batches(seed):
    dataset = make_plane_dataset()
    return list(itertools.islice(generate_crop_batches(dataset, Preprocessing(0.5, dataset.features), seed), 2))


def test_crop_batches_are_determined_by_the_seed():
    batches = take_crop_batches(seed=0)
    torch.testing.assert_close(take_crop_batches(seed=0), batches, rtol=0, atol=0)
    assert not torch.equal(take_crop_batches(seed=1)[0]["coord"], batches[0]["coord"])
    assert not torch.equal(batches[1]["coord"], batches[0]["coord"])


def test_crops_have_a_fixed_size_and_their_normals_rotate_with_them():
    crop_points, batch_size = DEMO_HYPERPARAMETERS.crop_points, DEMO_HYPERPARAMETERS.batch_size
    for batch in take_crop_batches(seed=0):
        assert batch["offset"].tolist() == [crop_points * (index + 1) for index in range(batch_size)]
        normal = batch["feat"][:, 1:]
        assert (normal.norm(dim=1) - 1).abs().max() < 1e-6
        assert normal[:, 1].abs().max() > 0.1
        assert (batch["coord"] * normal).sum(1).abs().max() < 1e-4


def make_indexed_shapes():
    """Return 64 shapes whose labels are their indices."""
    points = np.random.default_rng(0).normal(size=(64, 16, 3)).astype(np.float32)
    return Shapes(points, np.arange(64), [str(index) for index in range(64)])


def test_each_epoch_is_a_new_permutation_of_the_shapes():
    batches = itertools.islice(generate_shape_batches(make_indexed_shapes(), seed=0, first_step=0), 4)
    first_epoch, second_epoch = torch.cat([batch["category"] for batch in batches]).view(2, 64).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(64))
    assert first_epoch != second_epoch


def test_shape_batches_and_the_torch_generator_depend_only_on_the_step():
    def take_batches(first_step):
        batches = itertools.islice(generate_shape_batches(make_indexed_shapes(), 0, first_step), 5 - first_step)
        return [batch | dict(dropout_noise=torch.rand(4)) for batch in batches]

    torch.testing.assert_close(take_batches(first_step=3), take_batches(first_step=0)[3:], rtol=0, atol=0)
