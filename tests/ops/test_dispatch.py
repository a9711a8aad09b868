import sys
import warnings
from unittest import mock

import pytest
import torch
from support.data import make_cloud

from retrofpn_plugin import InputError, ops
from retrofpn_plugin.host.doctor import diagnose
from retrofpn_plugin.ops.attention import ATTENTION
from retrofpn_plugin.ops.dispatch import Backend, are_kernels_enabled
from retrofpn_plugin.ops.sampling import SAMPLING, numba_kernel
from retrofpn_plugin.ops.sparse_conv import SPARSE_CONV

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _reset_dispatch_state(monkeypatch):
    monkeypatch.delenv("RETROFPN_BACKEND", raising=False)
    monkeypatch.delenv("RETROFPN_PLAIN", raising=False)
    for table in (SAMPLING, ATTENTION):
        monkeypatch.setattr(table, "_kernels", {})
        monkeypatch.setattr(table, "_check_results", {})


def sample_zeros(coord, batch, counts):
    return torch.zeros(int(counts.sum()), dtype=torch.long)


def raise_compilation_error(*_):
    raise RuntimeError("compilation failed")


def sample_five_points():
    return ops.farthest_point_sample(*make_cloud("uniform", 50), [5]).tolist()


def get_sampling_module(dtype=torch.float32):
    return SAMPLING.select_backend(CPU, dtype, 1024).__name__.rpartition(".")[2]


def get_sampling_finding():
    return next(finding for finding in diagnose() if finding.subject == "sampling on cpu")


@pytest.mark.parametrize(
    ("kernel", "reason"), [(sample_zeros, "differs"), (raise_compilation_error, "compilation failed")]
)
def test_a_failing_kernel_falls_back_to_the_reference_and_warns_once(monkeypatch, kernel, reason):
    with ops.plain_path():
        expected = sample_five_points()
    monkeypatch.setattr(numba_kernel, "sample_points", kernel)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        assert [sample_five_points(), sample_five_points()] == [expected, expected]
    (message,) = (str(record.message) for record in records)
    assert message.startswith("retrofpn: the sampling kernel failed")
    assert reason in message
    assert reason in get_sampling_finding().state


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), OSError(28, "No space left on device")])
def test_a_kernel_is_used_again_after_a_transient_failure(monkeypatch, error):
    with monkeypatch.context() as patch:
        patch.setattr(numba_kernel, "sample_points", mock.Mock(side_effect=error))
        with pytest.warns(UserWarning, match="the sampling kernel failed"):
            assert get_sampling_module() == "reference"
    assert [get_sampling_module() for _ in range(4)] == ["reference"] * 2 + ["numba_kernel"] * 2


@pytest.mark.filterwarnings("ignore:retrofpn")
@pytest.mark.parametrize(("kernel", "expected_count"), [(sample_zeros, 1), (raise_compilation_error, 5)])
def test_a_persistent_failure_is_checked_a_logarithmic_number_of_times(monkeypatch, kernel, expected_count):
    monkeypatch.setattr(numba_kernel, "sample_points", mock.Mock(side_effect=kernel))
    assert {get_sampling_module() for _ in range(1000)} == {"reference"}
    assert numba_kernel.sample_points.call_count == expected_count


def test_attention_falls_back_to_the_reference_in_both_passes(monkeypatch):
    features, coord, index = torch.randn(6, 8, requires_grad=True), torch.randn(6, 3), torch.randint(6, (6, 3))

    def compute_output_and_gradient():
        output = ops.neighbour_attention(features, features, features, coord, coord, index, 2)
        return output, torch.autograd.grad(output.sin().sum(), features)

    with ops.plain_path():
        expected = compute_output_and_gradient()
    monkeypatch.setitem(ATTENTION.kernel_loaders, Backend.NUMBA, raise_compilation_error)
    with pytest.warns(UserWarning, match="the attention kernel failed"):
        torch.testing.assert_close(compute_output_and_gradient(), expected)


def test_the_first_use_check_is_isolated_from_grad_mode_autocast_and_rng():
    rng_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert ATTENTION.get_kernel_error(Backend.NUMBA, CPU, 4, 8, 12, torch.float32, False) is None
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("name", "module"),
    [("", "numba_kernel"), ("reference", "reference"), ("numba", "numba_kernel"), ("triton", "triton_kernel")],
)
def test_the_variable_selects_the_backend_except_for_float64_and_plain_path(monkeypatch, name, module):
    if name == "triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        if torch.cuda.is_available():
            pytest.skip("importing the kernels in interpreter mode would affect the GPU tests")
    monkeypatch.setenv("RETROFPN_BACKEND", name)
    assert (get_sampling_module(), are_kernels_enabled()) == (module, name != "reference")
    assert get_sampling_module(torch.float64) == "reference"
    with ops.plain_path():
        assert (get_sampling_module(), are_kernels_enabled()) == ("reference", False)
    assert get_sampling_module() == module
    monkeypatch.setenv("RETROFPN_PLAIN", "1")
    assert (get_sampling_module(), are_kernels_enabled()) == ("reference", False)


def test_an_operator_without_a_kernel_for_the_forced_backend_runs_the_reference(monkeypatch):
    monkeypatch.setenv("RETROFPN_BACKEND", "triton")
    assert SPARSE_CONV.select_backend(CPU, torch.float32, torch.float32) is SPARSE_CONV.reference


def test_a_forced_kernel_is_not_checked_and_its_errors_propagate(monkeypatch):
    monkeypatch.setenv("RETROFPN_BACKEND", "numba")
    monkeypatch.setattr(numba_kernel, "sample_points", sample_zeros)
    assert sample_five_points() == [0] * 5
    monkeypatch.setattr(numba_kernel, "sample_points", raise_compilation_error)
    with pytest.raises(RuntimeError, match="compilation failed"):
        sample_five_points()


def test_forcing_triton_raises_if_it_is_not_installed(monkeypatch):
    monkeypatch.setenv("RETROFPN_BACKEND", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "retrofpn_plugin.ops.sampling.triton_kernel", raising=False)
    monkeypatch.delattr(ops.sampling, "triton_kernel", raising=False)
    with pytest.raises(ImportError, match="triton"):
        get_sampling_module()


@pytest.mark.parametrize(
    ("name", "device_name", "message"),
    [
        ("cuda", "cpu", "RETROFPN_BACKEND='cuda' is not a backend. Set it to one of reference, numba, triton"),
        ("triton", "cpu", "needs TRITON_INTERPRET=1"),
        ("numba", "cuda:0", "RETROFPN_BACKEND=numba does not support tensors on cuda:0"),
    ],
)
def test_an_unusable_backend_is_rejected(monkeypatch, name, device_name, message):
    monkeypatch.setenv("RETROFPN_BACKEND", name)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match=message):
        SAMPLING.select_backend(torch.device(device_name), torch.float32, 1024)


@pytest.mark.parametrize(
    ("variable", "value", "state", "is_failure"),
    [
        ("RETROFPN_PLAIN", "1", "reference implementation, because of RETROFPN_PLAIN=1", False),
        ("RETROFPN_BACKEND", "numba", "Numba kernel, unchecked, because of RETROFPN_BACKEND=numba", False),
        ("RETROFPN_BACKEND", "fast", "fails: InputError: RETROFPN_BACKEND='fast' is not a backend", True),
    ],
)
def test_doctor_reports_a_forced_backend(monkeypatch, variable, value, state, is_failure):
    monkeypatch.setenv(variable, value)
    finding = get_sampling_finding()
    assert (finding.state.partition(". ")[0], finding.fix, finding.is_failure) == (
        state,
        f"unset {variable}",
        is_failure,
    )
