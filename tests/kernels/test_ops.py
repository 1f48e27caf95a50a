"""The kernels as torch operators."""

import pytest
import torch

from hf_daod_kernels.self_check import through_autograd
from tests.kernels.problems import assert_identical, attend, make_problem, results


@pytest.mark.parametrize("coordinates", [0, 4])
def test_opcheck(target, coordinates):
    operands = make_problem(coordinates).map(lambda tensor: tensor.to(target.device).requires_grad_())
    value, shapes, *others = operands
    arguments = (value, [size for shape in shapes for size in shape], *others, target.backend)
    report = torch.library.opcheck(torch.ops.hf_daod_kernels.attention.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_all_image_sizes(target):
    compiler = "inductor" if target.device == "cuda" else "aot_eager"  # inductor needs a C++ compiler on the CPU
    compiled = torch.compile(lambda x: attend(x, target.backend), fullgraph=True, dynamic=True, backend=compiler)
    for shapes, stance in (((5, 7), (4, 13)), "default"), (((9, 8), (14, 15)), "fail_on_recompile"):
        operands = make_problem(2, shapes).map(lambda tensor: tensor.to(target.device))
        output_grad = torch.ones(operands.output_shape, device=target.device)
        with torch.compiler.set_stance(stance):
            actual = through_autograd(compiled)(operands, output_grad)
        torch.testing.assert_close(actual, through_autograd(lambda x: attend(x, target.backend))(operands, output_grad))


def test_autocast_and_inference_mode_change_nothing(target):
    operands = make_problem(2, heads=3)  # no other test has these sizes, so the self-check runs in here too
    with torch.inference_mode(), torch.autocast(target.device, torch.bfloat16):
        output = attend(operands.map(lambda tensor: tensor.to(target.device)), target.backend)
    assert_identical(output.cpu(), results(operands, target)[0])


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x._replace(shapes=((5, 7), (2, 3))), "cover 41 tokens"),
        (lambda x: x._replace(shapes=((-5, -7), (1, 3))), "positive height"),
        (lambda x: x._replace(value=x.value.flatten(2)), r"\(B, S, H, D\)"),
        (lambda x: x._replace(value=x.value.long()), "floating-point"),
        (lambda x: x._replace(points=x.points[:1]), "offsets of shape"),
        (lambda x: x._replace(scores=x.scores[:, :5]), "logits of shape"),
        (lambda x: x._replace(references=x.references[..., :3]), "references of shape"),
        (lambda x: x._replace(references=None), "weights of shape"),
    ],
)
def test_operands_that_disagree_are_refused(backend, change, message):
    with pytest.raises(ValueError, match=message):
        attend(change(make_problem(4)), backend)
