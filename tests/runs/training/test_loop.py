import math

import pytest
import torch
from torch import nn

from retrofpn_plugin import InputError
from retrofpn_plugin.runs.training.loop import History, train_model


class ScaledWeight(nn.Module):
    """The loss is `scale * weight`, so a step at a learning rate of 1 subtracts `scale` from the weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(1.0))

    def forward(self, batch):
        return dict(loss=batch["scale"] * self.weight)


def train(model, history, scales, deadline=math.inf):
    scheduler = torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(model.parameters(), lr=1), lambda step: 1)
    train_model(model, (dict(scale=scale) for scale in scales), scheduler, history, lambda loss: None, deadline)


def test_isolated_non_finite_losses_do_not_change_the_weights():
    train(model := ScaledWeight(), history := History(), [2, *[math.nan] * 9, 3, math.inf, 4])
    assert (model.weight.item(), history.step_count) == (-8, 13)


def test_deadline_waits_for_a_finite_loss():
    train(ScaledWeight(), history := History(), [math.nan, 2, 3], deadline=-math.inf)
    assert history.step_count == 2


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ([2, 2, *[math.nan] * 50], r"diverged at step 3: the loss is non-finite .* at step 12\."),
        ([2, math.inf], r"diverged at step 2: the loss is non-finite .* at step 2\."),
    ],
)
def test_loss_that_stays_non_finite_stops_training(scales, message):
    with pytest.raises(InputError, match=message):
        train(ScaledWeight(), History(), scales)


def test_non_finite_weight_with_a_finite_loss_stops_training():
    model = ScaledWeight()
    model.weight.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(InputError, match="diverged at step 1: weight is non-finite"):
        train(model, History(), [2])
