import pytest
import torch

from retrofpn_plugin.host.shims import flash_attn as shim

TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_inputs(lengths, head_dim, dtype, device):
    qkv = torch.randn(sum(lengths), 3, 2, head_dim).to(device, dtype).requires_grad_()
    return qkv, torch.tensor([0, *lengths], device=device).cumsum(0).int(), max(lengths)


def attend_by_definition(qkv, lengths, scale):
    outputs = []
    for sequence in qkv.double().split(lengths):
        query, key, value = sequence.permute(1, 2, 0, 3)
        outputs.append((((query @ key.mT) * scale).softmax(-1) @ value).transpose(0, 1))
    return torch.cat(outputs).to(qkv.dtype)


def assert_same_output_and_gradient(actual, expected, qkv):
    grad = torch.randn_like(expected)
    results = ((y, *torch.autograd.grad(y, qkv, grad)) for y in (actual, expected))
    torch.testing.assert_close(*results, rtol=TOLERANCE[qkv.dtype], atol=TOLERANCE[qkv.dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("head_dim", "scale"), [(16, 0.2), (18, None)])
def test_attention_stays_within_each_sequence(torch_device, dtype, head_dim, scale):
    lengths = [64, 64, 1, 0, 37, 64]
    qkv, *offsets = make_inputs(lengths, head_dim, dtype, torch_device)
    with torch.autocast(torch_device):
        actual = shim.flash_attn_varlen_qkvpacked_func(qkv, *offsets, softmax_scale=scale)
    assert_same_output_and_gradient(actual, attend_by_definition(qkv, lengths, scale or head_dim**-0.5), qkv)


@pytest.mark.parametrize("dropout_p", [0, 0.5])
def test_no_attention_matrix_is_saved(torch_device, dropout_p):
    qkv, *offsets = make_inputs([1024] * 3 + [700], 16, torch.bfloat16, torch_device)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        shim.flash_attn_varlen_qkvpacked_func(qkv, *offsets, dropout_p)
    assert 0 < sum(sizes) < 2 * qkv.numel()


def test_dropout_uses_one_mask_in_both_passes(torch_device):
    qkv, *offsets = make_inputs([16, 16], 16, torch.bfloat16, torch_device)
    with torch.no_grad():
        qkv[:, 0] = 0  # uniform weights
        qkv[:, 2] = torch.eye(16).repeat(2, 1)[:, None]  # so that the output is the weight matrix
    weights = shim.flash_attn_varlen_qkvpacked_func(qkv, *offsets, dropout_p=0.5)
    assert weights.unique().tolist() == [0, 2 / 16]
    grad_value = torch.autograd.grad(weights.sum(), qkv)[0][:, 2, :, 0]
    torch.testing.assert_close(grad_value, weights.unflatten(0, (2, 16)).sum(1).mT.flatten(0, 1))


def test_attention_equals_the_real_package(import_real_package, torch_device):
    real = import_real_package("flash_attn")
    qkv, *offsets = make_inputs([1024, 1024, 300], 16, torch.bfloat16, torch_device)
    outputs = (package.flash_attn_varlen_qkvpacked_func(qkv, *offsets) for package in (shim, real))
    assert_same_output_and_gradient(*outputs, qkv)
