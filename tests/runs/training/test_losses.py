import torch

from retrofpn_plugin.runs.training.losses import compute_classification_loss


def test_label_smoothing_is_distributed_over_the_incorrect_classes_only():
    logits = torch.randn(2, 3)
    targets = torch.tensor([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]])
    expected = -(targets * logits.log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(compute_classification_loss(logits, torch.tensor([0, 2])), expected)
