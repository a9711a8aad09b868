import numpy as np
import torch
from torch.nn import functional as F

from retrofpn_plugin.data.preprocessing import Preprocessing
from retrofpn_plugin.data.scenes import Scene
from retrofpn_plugin.runs.training.evaluation import evaluate_segmentation


class HeightSegmentor(torch.nn.Module):
    """Predicts class floor(z)."""

    def forward(self, batch):
        return dict(seg_logits=F.one_hot(batch["feat"][:, 0].long(), 3))


def make_scene(heights, labels):
    return Scene("column", np.outer(heights, [0.0, 0, 1]), np.array(labels))


def test_all_labelled_points_of_all_scenes_are_counted_at_full_resolution():
    first_scene, second_scene = make_scene([0.1, 0.2, 1.5, 2.5], [0, 1, 1, -1]), make_scene([0.5, 2.5], [0, 1])
    loaders = [lambda: first_scene, lambda: second_scene]
    evaluation = evaluate_segmentation(HeightSegmentor(), loaders, Preprocessing(1.0, ["height"]), 3)
    assert evaluation.confusion.tolist() == [[2, 0, 0], [1, 1, 1], [0, 0, 0]]
    assert evaluation.class_iou == [2 / 3, 1 / 3, None]
    assert evaluation.first_prediction.tolist() == [0, 0, 1, 2]
