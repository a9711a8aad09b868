import pytest
import torch

from retrofpn_plugin.ops.gate import GATE, interpolate_with_gate


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (70, 32), (33, 5)])
def test_output_and_gradients_equal_lerp(device, shape, dtype):
    inputs = [(torch.randn(shape) * scale).to(device, dtype).requires_grad_() for scale in (1, 1, 30)]
    grad_output = torch.randn(shape[::-1]).to(device, dtype).T
    start, end, gate_logits = (tensor.double() for tensor in inputs)
    actual, expected = (
        (output, torch.autograd.grad(output, inputs, grad_output))
        for output in (interpolate_with_gate(*inputs), torch.lerp(start, end, gate_logits.sigmoid()).to(dtype))
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=50 * torch.finfo(dtype).eps)


def test_infinite_logits_select_one_input_and_nan_propagates(device):
    gate_logits = torch.tensor([[-torch.inf, torch.inf, torch.nan]], device=device)
    output = interpolate_with_gate(torch.full_like(gate_logits, 2), torch.full_like(gate_logits, 5), gate_logits)
    torch.testing.assert_close(output.cpu(), torch.tensor([[2, 5, torch.nan]]), equal_nan=True)


def test_explicit_reference_gradients_equal_autograd():
    inputs, grad_output = [torch.randn(9, 4, requires_grad=True) for _ in range(3)], torch.randn(9, 4)
    expected = torch.autograd.grad(GATE.reference.compute_output(*inputs), inputs, grad_output)
    torch.testing.assert_close(GATE.reference.compute_gradients(*inputs, grad_output), expected)
