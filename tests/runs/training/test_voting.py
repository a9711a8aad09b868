import numpy as np
import torch
from rich.progress import Progress

from retrofpn_plugin.data.shapes import Shapes
from retrofpn_plugin.runs.training.voting import evaluate_with_voting


class ScaleDetector(torch.nn.Module):
    """For shapes of ones: predicts class 0 with certainty if they are unscaled, and otherwise class 1 with p = 0.88."""

    def forward(self, batch):
        is_unscaled = (batch["points"] == 1).flatten(1).all(1, keepdim=True).cpu()
        return dict(cls_logits=torch.where(is_unscaled, torch.tensor([100.0, 0]), torch.tensor([0, 2.0])))


def test_first_vote_is_unscaled_and_votes_sum_probabilities():
    shapes = Shapes(np.ones((40, 4, 3), np.float32), np.repeat([0, 1], [10, 30]), ["first", "second"])
    for vote_count, expected in [(1, [[10, 0], [30, 0]]), (2, [[10, 0], [30, 0]]), (3, [[0, 10], [0, 30]])]:
        evaluation = evaluate_with_voting(ScaleDetector(), shapes, vote_count, 0, Progress(disable=True))
        assert evaluation.confusion.tolist() == [[10, 0], [30, 0]]
        assert evaluation.confusion_with_voting.tolist() == expected
