"""Many tests are judged by a plain session and ONNX's checker. For these, older releases are no judge.

Only a fault of that reference belongs here. What ortbridge itself computes there is held by test_old_runtimes.py.
"""

import re

import numpy as np
import onnx
import pytest

from ortbridge._runtime.installation import RELEASE
from tests.rules.samples.generated_models import ROWS as GENAI_ROWS

# By test, what a plain session does from 1.20 to 1.29.
_FAULTS_BY_TEST = {
    r"test_generated_forms.*(sliding_cache|linear_attention)": "lacks the form",
    r"test_grouped_queries\[.*padded": "gives other values at padded positions",
    r"test_wholly_masked_attention_row\[operator": "gives no zeros for that row",
    r"test_an_empty_sequence_in_the_batch\[RNN": "leaves that row unwritten",
    r"test_quantised_weights_alone.*\[GatherBlock": "misreads an odd number of zero points",
    r"test_branches_sequences_and_a_branch_that_never_runs\[float64": "fails to load a branch that it has folded",
    r"test_no_regions_or_no_images\[(.*Resize2|True-GridSample|True-RoiAlign)": "fails on the empty gradients",
    r"test_precision\[float64-(Cos|FusedMatMul)-": "has no kernel in that type",
    r"test_precision\[float16-MatMulNBits-[1256]": "gives wrong numbers in that type, or fails",
    r"test_precision\[float16-LayerNormalization-[45]": "rounds the statistics to that type",
}


def _lacks_kernel(sample):
    return sample.op_type in ("DeformConv", "TensorScatter") or any(sample is row for row in GENAI_ROWS)


def _fault_in_a_sample(sample):
    name, attrs, first = sample.op_type, sample.attrs, np.shape(sample.inputs[0])
    if _lacks_kernel(sample):
        return "has no kernel for it"
    if name == "Attention" and attrs.get("softcap"):
        return "caps the scores after masking them"
    if name == "AveragePool" and attrs.get("ceil_mode") and attrs.get("count_include_pad"):
        return "counts elements past the padding"
    if name == "Conv" and 0 in first:
        return "sums over an empty axis wrongly"
    if name == "ScatterND" and np.shape(sample.inputs[1])[-1:] == (0,):
        return "divides by zero"
    if name == "STFT" and first[2:] == (2,):
        return "misreads complex signals"
    if (
        name == "LinearClassifier"
        and attrs.get("post_transform") == "LOGISTIC"
        and len(attrs.get("intercepts", ())) == 1
    ):
        return "gives other scores for two classes"
    return None


def _fault_of_the_runtime(item, parameters):
    for pattern, fault in _FAULTS_BY_TEST.items() if RELEASE >= (1, 20) else ():
        if re.search(pattern, item.nodeid):
            return fault
    if item.nodeid.startswith("tests/transforms/test_rule_table.py") and _lacks_kernel(
        item.module.ROWS[parameters["name"]]
    ):
        return "has no kernel for it"
    return _fault_in_a_sample(parameters["sample"]) if hasattr(parameters.get("sample"), "op_type") else None


def skip_without_reference(item):
    if item.path.parent.name in ("runtime", "devices"):
        return
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if RELEASE < (1, 30) and (fault := _fault_of_the_runtime(item, parameters)):
        pytest.skip(f"a plain session of this runtime {fault}")
    if onnx.__version__.startswith("1.20."):
        if re.search(r"test_scikit_learn.*TreeEnsemble", item.nodeid):
            pytest.skip("skl2onnx cannot write trees with this onnx and a recent protobuf")
        sample = parameters.get("sample")
        if getattr(sample, "op_type", None) == "GatherND" and np.ndim(sample.inputs[1]) == 1:
            pytest.skip("this onnx infers no shape for the output, which its checker then misses")
