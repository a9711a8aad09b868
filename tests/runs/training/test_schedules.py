import pytest
import torch

from retrofpn_plugin.data.hyperparameters import DEMO_HYPERPARAMETERS
from retrofpn_plugin.runs.training.schedules import build_classification_scheduler, build_segmentation_scheduler


def collect_learning_rates(build_scheduler, step_count):
    scheduler, learning_rates = build_scheduler(torch.nn.Linear(1, 1), step_count), []
    for _ in range(step_count):
        learning_rates += scheduler.get_last_lr()
        scheduler.optimizer.step()
        scheduler.step()
    return learning_rates


@pytest.mark.parametrize("step_count", [1, 4, 25, 50, 600])
def test_segmentation_schedule_warms_up_and_anneals_for_any_step_count(step_count):
    learning_rates, max_lr = collect_learning_rates(build_segmentation_scheduler, step_count), DEMO_HYPERPARAMETERS.lr
    assert learning_rates[0] == pytest.approx(max_lr / 10)
    if step_count > 1:
        assert (max(learning_rates), learning_rates[-1]) == pytest.approx((max_lr, max_lr / 1000))


def test_classification_schedule_is_a_cosine():
    assert collect_learning_rates(build_classification_scheduler, 3) == pytest.approx([0.01, 0.0075, 0.0025])
