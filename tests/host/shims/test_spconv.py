import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from retrofpn_plugin.host.shims.spconv import cpu_patch
from retrofpn_plugin.host.shims.spconv import pytorch as shim

SHAPE = [24, 23, 25]


@pytest.fixture
def real_spconv(import_real_package, torch_device):
    """As `retrofpn run` supplies it: with our arithmetic on a CPU."""
    if torch_device == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, spconv is not patched for the CPU")
    package = import_real_package("spconv", "spconv.pytorch")
    if torch_device == "cpu":
        cpu_patch.patch_spconv_for_cpu(package)
    return package


@pytest.fixture
def triton_spconv(import_real_package):
    return import_real_package("spconv_triton", "spconv_triton.pytorch")


@pytest.fixture(params=["shim", "shim on the reference backend", "real"])
def spconv(request, monkeypatch):
    if "reference" in request.param:
        monkeypatch.setenv("RETROFPN_BACKEND", "reference")
    return request.getfixturevalue("real_spconv") if request.param == "real" else shim


@pytest.fixture
def sparse(spconv, torch_device, monkeypatch):
    """Enough voxels and threads for the real package's own CPU arithmetic to give wrong rows."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    indices = (torch.rand(2, *SHAPE) < 0.4).nonzero().int()
    indices = indices[torch.randperm(len(indices))].to(torch_device)
    features = torch.randn(len(indices), 6, device=torch_device, requires_grad=True)
    yield spconv.SparseConvTensor(features, indices, SHAPE, 2)
    torch.set_num_threads(thread_count)


def to_dense(sparse):
    dense = sparse.features.new_zeros(2, *SHAPE, sparse.features.shape[1])
    return dense.index_put(tuple(sparse.indices.long().T), sparse.features).permute(0, 4, 1, 2, 3)


def gather_voxels(dense, indices):
    scene, x, y, z = indices.long().T
    return dense[scene, :, x, y, z]


def assert_same_output_and_gradients(sparse_output, dense_output, inputs):
    actual, expected = sparse_output.features, gather_voxels(dense_output, sparse_output.indices)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    grad = torch.randn_like(actual)
    gradients = (torch.autograd.grad(y, inputs, grad) for y in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("kernel", "channels"), [(3, 7), (5, 7), (3, 32)])
def test_submanifold_convolution_equals_a_dense_one(spconv, sparse, torch_device, kernel, channels):
    conv = spconv.SubMConv3d(6, channels, kernel).to(torch_device)
    dense = F.conv3d(to_dense(sparse), conv.weight.permute(0, 4, 1, 2, 3), conv.bias, padding=kernel // 2)
    assert_same_output_and_gradients(conv(sparse), dense, [sparse.features, conv.weight, conv.bias])
    with torch.no_grad():  # where spconv fuses the bias, which it rejects on a CPU
        expected = gather_voxels(dense, sparse.indices)
        torch.testing.assert_close(conv.eval()(sparse).features, expected, atol=1e-4, rtol=1e-4)


def test_strided_and_inverse_convolutions_equal_dense_ones(spconv, sparse, torch_device):
    down = spconv.SparseConv3d(6, 7, 2, 2, indice_key="a", bias=False).to(torch_device)
    up = spconv.SparseInverseConv3d(7, 5, 2, indice_key="a", bias=False).to(torch_device)
    coarse = F.conv3d(to_dense(sparse), down.weight.permute(0, 4, 1, 2, 3), stride=2)
    # The last plane of an odd extent has no parent.
    dense = F.pad(F.conv_transpose3d(coarse, up.weight.permute(4, 0, 1, 2, 3), stride=2), (0, 1, 0, 1))
    assert_same_output_and_gradients(up(down(sparse)), dense, [sparse.features, down.weight, up.weight])


@pytest.mark.parametrize("torch_device", ["cpu"])
def test_under_autocast_the_result_is_rounded_once(spconv, sparse):
    conv = spconv.SubMConv3d(6, 7, 3, bias=False)
    exact = conv(sparse).features
    with torch.autocast("cpu", torch.bfloat16):
        rounded = conv(sparse).features
    assert torch.equal(rounded, exact.bfloat16())
    grad, inputs = torch.randn_like(rounded), [sparse.features, conv.weight]
    torch.testing.assert_close(
        torch.autograd.grad(rounded, inputs, grad), torch.autograd.grad(exact, inputs, grad.float())
    )


def run_unet(package, indices, shape=SHAPE, batch_size=2):
    torch.manual_seed(0)
    network = package.SparseSequential(
        package.SubMConv3d(16, 16, 3, padding=1, indice_key="fine"),
        torch.nn.Tanh(),
        package.SparseConv3d(16, 16, kernel_size=2, stride=2, indice_key="down"),
        package.SubMConv3d(16, 16, 3, bias=False),
        package.SparseInverseConv3d(16, 16, 2, indice_key="down"),
        package.SubMConv3d(16, 16, 3, indice_key="fine"),
        package.SubMConv3d(16, 5, 1),
    ).to(indices.device)
    features = torch.randn(len(indices), 16).to(indices.device).requires_grad_()
    output = network(package.SparseConvTensor(features, indices, shape, batch_size)).features
    return network.state_dict(), output, torch.autograd.grad(output.sin().sum(), [features, *network.parameters()])


@pytest.mark.parametrize("package", ["real_spconv", "triton_spconv"])
def test_one_seed_gives_the_weights_outputs_and_gradients_of_the_real_packages(request, torch_device, package):
    if (package, torch_device) == ("triton_spconv", "cpu"):
        pytest.skip("spconv-triton needs a GPU")
    indices = (torch.rand(2, *SHAPE) < 0.2).nonzero().int().contiguous().to(torch_device)
    if torch_device == "cpu":  # repeated voxels, as after scene mixing. On a GPU, which of them is read is undefined
        indices = indices[torch.randint(len(indices), (len(indices),))]
    expected = run_unet(request.getfixturevalue(package), indices)
    torch.testing.assert_close(run_unet(shim, indices), expected, atol=1e-3, rtol=1e-4)


@given(st.integers(17, 19), st.integers(0, 9))
def test_voxel_keys_do_not_collide_on_a_grid_of_over_2_to_the_32_voxels(bits, corner):
    near = torch.tensor([[0, corner, 0, 0], [0, corner, 0, 1]])
    far = [[0, corner + 2**shift, 0, 0] for shift in range(1, 16)] + [[0, corner, 2**bits - 1, 2**bits - 1]]
    indices = torch.cat([near, torch.tensor(far)]).int()
    conv = shim.SubMConv3d(1, 1, 3, bias=False)
    torch.nn.init.ones_(conv.weight)
    output = conv(shim.SparseConvTensor(torch.ones(len(indices), 1), indices, [2**bits] * 3, 1))
    assert output.features.flatten().tolist() == [2, 2] + [1] * len(far)


@pytest.mark.parametrize("torch_device", ["cpu"])
@pytest.mark.parametrize("package", ["shim", "real"])
@pytest.mark.parametrize(
    ("shape", "batch_size", "shift"),
    [
        pytest.param([2**14, 2**12, 2**12], 1, (0, 2**11, 0, 0), id="one scene"),
        pytest.param([2**10] * 3, 33, (32, 0, 0, 0), id="scenes of 2**30 cells"),
        pytest.param(list(np.array([2**14, 2**12, 2**12], np.int32)), 1, (0, 2**11, 0, 0), id="NumPy shape"),
    ],
)
def test_distant_voxels_do_not_interact_on_a_large_grid(request, torch_device, package, shape, batch_size, shift):
    """The two clusters have equal keys modulo 2**32, on the fine and on the coarse grid."""
    package = shim if package == "shim" else request.getfixturevalue("real_spconv")
    first, second = ((torch.rand(1, 6, 6, 6) < 0.4).nonzero().int().contiguous() for _ in range(2))
    expected = run_unet(shim, torch.cat([first, second + torch.tensor([1, 0, 0, 0]).int()]))
    actual = run_unet(package, torch.cat([first, second + torch.tensor(shift).int()]), shape, batch_size)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("torch_device", ["cpu"])
def test_real_layers_without_a_64_bit_pair_finder_are_refused_on_a_large_grid(real_spconv):
    indices = torch.zeros(1, 4, dtype=torch.int32)
    for conv in (real_spconv.SubMConv3d(1, 1, 3, dilation=2), real_spconv.SparseConv3d(1, 1, 3, 2, padding=1)):
        assert len(conv(real_spconv.SparseConvTensor(torch.ones(1, 1), indices, [8] * 3, 1)).features) == 1
        with pytest.raises(ValueError, match="32-bit voxel keys"):
            conv(real_spconv.SparseConvTensor(torch.ones(1, 1), indices, [2**12] * 3, 1))


def test_unsupported_uses_are_rejected():
    with pytest.raises(NotImplementedError, match="stride == kernel_size"):
        shim.SparseConv3d(1, 1, 3, 2)
    with pytest.raises(AttributeError, match=r"SparseMaxPool3d.*pip install spconv"):
        shim.SparseMaxPool3d  # noqa: B018
    x = shim.SparseConvTensor(torch.ones(2, 1), torch.eye(2, 4, dtype=torch.int32), [2] * 3, 2)
    x = shim.SubMConv3d(1, 1, 3, indice_key="a")(x)
    with pytest.raises(ValueError, match=r"expected \[2, 1\] and \[3, 3, 3\]"):
        shim.SubMConv3d(1, 1, 5, indice_key="a")(x)
    with pytest.raises(ValueError, match=r"features \[1, 1\]"):
        shim.SubMConv3d(1, 1, 3, indice_key="a")(x.replace_feature(torch.ones(1, 1)))
