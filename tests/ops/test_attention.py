from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retrofpn_plugin import InputError
from retrofpn_plugin.ops import Position, neighbour_attention, plain_path

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


class AttentionCase(NamedTuple):
    features: list  # query, key, value
    geometry: tuple  # query_coord, support_coord, index
    position: list  # hidden, terms; or empty
    grad_output: torch.Tensor
    head_count: int


def make_case(query_count, support_count, k, head_count=4, head_width=8, dtype=torch.float32):
    row_counts = query_count, support_count, support_count
    features = [torch.randn(row_count, head_count * head_width).to(dtype) for row_count in row_counts]
    index = torch.randint(support_count, (query_count, k))
    index[torch.rand(query_count, k) < 0.2] = -1
    index[0] = -1  # a query without neighbours
    geometry = (torch.randn(query_count, 3), torch.randn(support_count, 3), index)
    position = [torch.randn(3, 4), torch.randn(2 * head_count, 4) / 3]
    return AttentionCase(features, geometry, position, torch.randn_like(features[0]), head_count)


def compute_output_and_gradients(case, device="cpu", dtype=None):
    inputs = [tensor.to(device, dtype).detach().requires_grad_() for tensor in (*case.features, *case.position)]
    position = Position(*inputs[3:]) if case.position else None
    output = neighbour_attention(
        *inputs[:3], *(tensor.to(device) for tensor in case.geometry), case.head_count, position
    )
    assert output.dtype == inputs[0].dtype
    return [tensor.cpu() for tensor in (output, *torch.autograd.grad(output, inputs, case.grad_output.to(output)))]


def assert_close_to_float64(case, device="cpu"):
    results = compute_output_and_gradients(case, device)
    with plain_path():
        expected_results = compute_output_and_gradients(case, dtype=torch.float64)
    for actual, expected in zip(results, expected_results, strict=True):
        tolerance = TOLERANCES[results[0].dtype] * max(1, expected.abs().max().item())
        tolerance += 1e-5 * case.geometry[2].numel() ** 0.5  # rounding in sums over pairs, which may cancel to zero
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def assert_repeatable(case, device="cpu"):
    torch.testing.assert_close(*(compute_output_and_gradients(case, device) for _ in range(2)), rtol=0, atol=0)


def test_reference_implements_equations_2_and_3():
    (query, key, value), (query_coord, support_coord, index), (hidden, terms), *_ = make_case(6, 9, 4, 2, 3)
    with plain_path():
        output = neighbour_attention(query, key, value, query_coord, support_coord, index, 2, Position(hidden, terms))
    for i, rows in enumerate(index):
        rows = rows[rows >= 0]
        hidden_units = ((support_coord[rows] - query_coord[i]) @ hidden[:, :3].T + hidden[:, 3]).relu()
        encoding = hidden_units @ terms[:, :3].T + terms[:, 3]
        for head, channels in enumerate([slice(0, 3), slice(3, 6)]):
            q, k = query[i, channels] + encoding[:, [head]], key[rows, channels] + encoding[:, [2 + head]]
            torch.testing.assert_close(
                output[i, channels], ((q * k).sum(1) / 3**0.5).softmax(0) @ value[rows, channels]
            )


@pytest.mark.parametrize(("head_count", "head_width", "k"), [(4, 8, 12), (4, 12, 3), (1, 32, 16), (3, 5, 1), (2, 1, 7)])
def test_output_and_gradients_for_each_head_shape(device, head_count, head_width, k):
    assert_close_to_float64(make_case(37, 19, k, head_count, head_width), device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_input(device, dtype):
    assert_close_to_float64(make_case(37, 19, 5, dtype=dtype), device)


def test_scores_beyond_the_float16_range_do_not_overflow(device):
    case = make_case(9, 9, 4, dtype=torch.float16)
    case.features[:2] = case.features[0] * 300, case.features[1] * 300
    expected = compute_output_and_gradients(case, dtype=torch.float64)[0]
    torch.testing.assert_close(compute_output_and_gradients(case, device)[0], expected.half())


def test_without_position_terms(device):
    assert_close_to_float64(make_case(37, 19, 5)._replace(position=[]), device)


def test_infinite_gradients_propagate_to_the_loss_scaler(device):
    case = make_case(9, 9, 4)
    case.grad_output[1:] = torch.inf
    assert not any(gradient.isfinite().all() for gradient in compute_output_and_gradients(case, device)[1:])


def test_autocast_and_inference_mode_do_not_change_the_output(device):
    features, geometry, position = ([tensor.to(device) for tensor in group] for group in make_case(9, 9, 4)[:3])
    expected = neighbour_attention(*features, *geometry, 4, Position(*position))
    with torch.inference_mode(), torch.autocast(device.type):
        assert torch.equal(neighbour_attention(*features, *geometry, 4, Position(*position)), expected)


def test_float64_has_correct_first_and_second_derivatives(device):
    case = make_case(4, 3, 2, head_count=2, head_width=2)
    inputs = [tensor.double().requires_grad_() for tensor in (*case.features, *case.position)]

    def attend(query, key, value, hidden, terms):
        return neighbour_attention(query, key, value, *case.geometry, 2, Position(hidden, terms))

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)


def test_float32_double_backward_works_on_the_reference_and_raises_on_a_kernel():
    (query, key, value), geometry, *_ = make_case(5, 4, 3)

    def compute_second_derivative(query):
        output = neighbour_attention(query.requires_grad_(), key.to(query), value.to(query), *geometry, 4)
        (gradient,) = torch.autograd.grad(output.square().sum(), query, create_graph=True)
        gradient.sum().backward()
        return query.grad

    with plain_path():
        expected = compute_second_derivative(query.double()).float()
        torch.testing.assert_close(compute_second_derivative(query.clone()), expected)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        compute_second_derivative(query.clone())


@given(st.integers(1, 6000), st.integers(1, 900), st.integers(1, 20), st.sampled_from([(4, 8), (3, 5)]))
def test_numba_kernel_on_any_size(query_count, support_count, k, head_shape):
    torch.manual_seed(query_count)
    assert_close_to_float64(make_case(query_count, support_count, k, *head_shape))


def test_deterministic_mode(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("retrofpn_plugin.ops.attention.triton_kernel.DETERMINISTIC_CHUNK_ELEMENTS", 2000)
    case = make_case(50, 7, 3)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close_to_float64(case, device)
        assert_repeatable(case, device)
    finally:
        torch.use_deterministic_algorithms(False)


def test_numba_kernel_is_correct_and_repeatable_on_several_threads():
    case, thread_count = make_case(20_000, 30, 12), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_close_to_float64(case)
        assert_repeatable(case)
    finally:
        torch.set_num_threads(thread_count)


def test_mismatched_shapes_are_rejected():
    (query, key, value), geometry, (hidden, terms), *_ = make_case(5, 4, 2, 2, 3)
    with pytest.raises(InputError, match=r"key and value \[4, C\]"):
        neighbour_attention(query, key[:2], value, *geometry, 2)
    with pytest.raises(InputError, match="4 heads do not divide 6"):
        neighbour_attention(query, key, value, *geometry, 4)
    with pytest.raises(InputError, match=r"position.terms \[4, 4\], not \[3, 4\] and \[2, 4\]"):
        neighbour_attention(query, key, value, *geometry, 2, Position(hidden, terms[:2]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(index=torch.zeros(2, 1)), "index must be int32 or int64"),
        (dict(query_coord=torch.zeros(3, 3)), r"query_coord must be \[2, 3\]"),
        (dict(support_coord=torch.zeros(0, 3)), "M > 0"),
        (dict(support_coord=torch.zeros(2, 3).double()), "Use one dtype"),
    ],
)
def test_an_index_that_does_not_match_the_coordinates_is_rejected(overrides, message):
    arguments = dict.fromkeys(["query", "key", "value", "query_coord", "support_coord"], torch.zeros(2, 3))
    with pytest.raises(InputError, match=message):
        neighbour_attention(**arguments | dict(index=torch.zeros(2, 1).long(), heads=1) | overrides)
