"""A mask that selects no rows, as for an expert that gets no tokens."""

import pytest
import torch

from ortbridge import OnnxModule
from tests.models import parse, randn

LAYERS = {
    "MatMul": ("y = MatMul(rows, w)", (8,), (8, 8), lambda x, w: x @ w),
    "Gemm": ("y = Gemm<transB=1>(rows, w)", (8,), (4, 8), lambda x, w: x @ w.T),
    "Einsum": ('y = Einsum<equation="ni,ij->nj">(rows, w)', (8,), (8, 8), lambda x, w: x @ w),
    "Conv": ("y = Conv<group=2>(rows, w)", (4, 5, 5), (4, 2, 3, 3), lambda x, w: torch.conv2d(x, w, groups=2)),
}


@pytest.mark.parametrize("in_branch", [False, True], ids=["main", "branch"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_weights_get_zeros_whatever_the_memory_held(layer, in_branch):
    body, row, weight, reference = LAYERS[layer]
    if in_branch:
        branch = f"() => (y) {{ {body} }}"
        body = f"z = If<then_branch=a {branch}, else_branch=b {branch}>(flag)"
    else:
        body += " z = Identity(y)"
    text = f"""g (float[N,{",".join(map(str, row))}] x, bool[N] mask, bool flag) => (float[] z) {{
        rows = Compress<axis=0>(x, mask)  {body}
    }}"""
    module = OnnxModule(parse(text, w=randn(*weight)))
    w, x, flag = module.weights["w"], torch.from_numpy(randn(3, *row)), torch.tensor(True)

    def gradient(x, mask):
        return torch.autograd.grad(module(x, mask, flag).sum(), w)[0]

    some, none = torch.tensor([True, False, True]), torch.zeros(3, dtype=torch.bool)
    torch.testing.assert_close(gradient(x, some), torch.autograd.grad(reference(x[some], w).sum(), w)[0])
    for _ in range(3):
        assert gradient(x * torch.nan, some).isnan().all()
        assert gradient(x, none).equal(torch.zeros(weight))
