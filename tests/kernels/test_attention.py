"""What every fused kernel must do."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_daod_kernels import KernelError
from tests.kernels.problems import Target, assert_identical, assert_matches_reference, attend, make_problem, results

every_form = pytest.mark.parametrize("coordinates", [0, 2, 4])


@every_form
def test_odd_sizes_match_the_reference(target, coordinates):
    assert_matches_reference(make_problem(coordinates, queries=19), target)


def test_the_encoders_sizes_match_the_reference(target):
    shapes = ((9, 13), (5, 7), (3, 4), (2, 2))
    assert_matches_reference(make_problem(2, shapes, heads=1, channels=32, points=4), target)


def test_sizes_of_one_match_the_reference(target):
    assert_matches_reference(make_problem(4, ((1, 1),), batch=1, queries=1, heads=1, channels=1, points=1), target)


@pytest.mark.parametrize(("dtype", "coordinates"), [(torch.bfloat16, 2), (torch.float16, 4)])
def test_half_precision_inputs_keep_float32_geometry(target, dtype, coordinates):
    operands = make_problem(coordinates, ((2, 150), (1, 3)))
    assert_matches_reference(operands.map(lambda x: x.to(dtype))._replace(references=operands.references), target)


def test_random_sizes_match_the_reference(target):
    @settings(
        max_examples=4 if target == Target("triton", "cpu") else 60, derandomize=True, deadline=None, database=None
    )
    @given(
        coordinates=st.sampled_from([0, 2, 4]),
        shapes=st.tuples(*[st.tuples(st.integers(1, 12), st.integers(1, 12))] * 2),
        batch=st.integers(1, 3),
        queries=st.integers(1, 40),
        seed=st.integers(0, 1000),
    )
    def check(**sizes):
        assert_matches_reference(make_problem(**sizes), target)

    check()


def test_points_on_edges_and_pixel_centres_match_the_reference(target):
    operands = make_problem(0, ((4, 8), (2, 1)), queries=16)
    sixteenths = torch.randint(-9, 26, operands.points.shape, generator=torch.Generator().manual_seed(0))
    assert_matches_reference(operands._replace(points=sixteenths / 16), target)


def test_a_sample_on_a_pixel_centre_is_that_pixel(target):
    operands = make_problem(0, ((4, 8), (2, 1)))
    weights = torch.zeros_like(operands.scores)
    weights[:, :, :, 0, 1] = 1
    centre = torch.tensor([6.5 / 8, 1.5 / 4]).expand_as(operands.points)
    output = results(operands._replace(points=centre, scores=weights), target)[0]
    assert_identical(output, operands.value[:, 1 * 8 + 6].flatten(1)[:, None].expand_as(output))


def test_strided_inputs_and_expanded_references_match_the_reference(target):
    operands = make_problem(2).map(lambda tensor: tensor.mT.contiguous().mT)
    assert_matches_reference(operands._replace(references=operands.references[:1].expand(2, -1, -1, -1)), target)


def test_extreme_logits_match_the_reference(target):
    operands = make_problem(2)
    logits = operands.scores * 40 + 500
    logits[..., 0] = -math.inf
    assert_matches_reference(operands._replace(scores=logits), target)


@pytest.mark.parametrize("coordinates", [0, 2])
def test_huge_and_infinite_locations_sample_nothing(target, coordinates):
    operands = make_problem(coordinates)
    wild = torch.tensor([math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 1e5, -1e5, 1e9])
    operands.points[0, ..., 0] = wild.view(-1, 1, 1, 1)
    operands.points[1, ..., 1] = wild.view(-1, 1, 1, 1)
    for result in results(operands, target):
        assert result is None or not result.any()


def test_a_nan_location_spoils_its_own_output_and_touches_no_value(target):
    operands = make_problem(0)
    operands.points[0, 3, 0] = math.nan
    output, value_grad, *_ = results(operands, target)
    spoilt = torch.zeros_like(output, dtype=torch.bool)
    spoilt[0, 3, :19] = True
    assert torch.equal(output.isnan(), spoilt)
    assert value_grad.isfinite().all()


@pytest.mark.parametrize("coordinates", [0, 2])
def test_nan_values_and_weights_spread_as_in_the_reference(target, coordinates):
    operands = make_problem(coordinates)
    operands.value[0, 0, 0, 4] = operands.value[1, -1, 1, 18] = math.nan
    operands.scores.flatten(3)[1, 2, 0, 1] = math.nan
    output = attend(operands.map(lambda tensor: tensor.to(target.device)), target.backend)
    expected = attend(operands, "torch").isnan()
    assert expected.any() and torch.equal(output.isnan().cpu(), expected)


@every_form
@pytest.mark.parametrize("sizes", [{"queries": 0}, {"batch": 0}])
def test_empty_inputs_give_an_empty_output_and_zero_gradients(target, coordinates, sizes):
    operands = make_problem(coordinates, **sizes)
    output, value_grad, *_ = results(operands, target)
    assert output.shape == operands.output_shape
    assert_identical(value_grad, torch.zeros_like(operands.value))


def test_backward_keeps_only_the_inputs(target):
    operands = make_problem(2).map(lambda tensor: tensor.to(target.device).requires_grad_())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        attend(operands, target.backend)
    assert saved == [tensor.data_ptr() for tensor in operands.tensors]


def test_constant_references_leave_the_other_gradients_unchanged(target):
    operands = make_problem(4).map(lambda tensor: tensor.to(target.device))
    offsets = operands.points.requires_grad_()
    (without,) = torch.autograd.grad(attend(operands, target.backend).sum(), offsets)
    operands.references.requires_grad_()
    assert_identical(without, torch.autograd.grad(attend(operands, target.backend).sum(), offsets)[0])


def test_a_second_derivative_is_refused(target):
    operands = make_problem(0).map(lambda tensor: tensor.to(target.device).requires_grad_())
    (grad,) = torch.autograd.grad(attend(operands, target.backend).sum(), operands.points, create_graph=True)
    with pytest.raises(KernelError, match="first derivatives only"):
        grad.sum().backward()
