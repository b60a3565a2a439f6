"""What exporters' habits of naming give away. Names only settle what use, position and value leave open."""

from __future__ import annotations

import re

# A number in the source code, as torch, Paddle, JAX, TensorFlow and ortbridge itself name it.
_LITERAL = re.compile(
    r"Constant(_\d+)?_output_0$|scalar_tensor|lora_scaling|(^|[./])constants?\d*([./]|$)|^Constant@|/Const(_\d+)?:0$|/[xy](:0)?$"
)
# Made up by an exporter, for a literal or for a parameter that it transposed or folded.
_GENERATED = re.compile(
    r"^(\d+|onnx::.*|(val|const|var|convert_element_type|_to_copy|permute|transpose|t)_\d+|const_.*_\d+|/.*_output_\d+)$"
)
# Named after the function that made it, which no parameter went into.
_FILL = re.compile(r"(^|/)((new_)?(zeros|ones|full)(_like)?(_\d+)?(:0)?|ConstantOfShape(_\d+)?_output_0)$")
_TORCH_LITERAL = re.compile(r"/Constant(_\d+)?_output_0$")
# torch's dynamo exporter names what it folds after the last function, whether or not a parameter went in.
_FOLDED = re.compile(
    r"(add|r?sub|mul|div|neg|pow|r?sqrt|log|where|masked_fill|tri[ul]|expand|repeat|slice|unsqueeze|view|clone|to"
    r"|lifted_tensor)(_\d+)?"
)
_LAYER_RESULT = re.compile(r"(linear|addmm|conv\dd|convolution)(_\d+)?")
_PARAMETER = re.compile(r"((^|[._/])(bias|strength)|[./](alpha|beta|scale|shift|[wb]_\d+)|^beta)(:0)?$", re.IGNORECASE)
# Not a bare "scale", which scalers have too.
_GAIN = re.compile(r"(^|[._/])(weight|gain|(gamma|(layer|logit)_?scale)_?\d*)(:0)?$", re.IGNORECASE)
_MEASURE = re.compile(r"(^|[._/])(mean|std|stddev|deviation|var|variance|min|max|count)(_|:0$|$)", re.IGNORECASE)
_EPSILON = re.compile(r"(^|[._/])eps(ilon)?\d*$")
_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance)(:0)?$")
# skl2onnx's names for the weights of a final estimator that it writes in standard operators.
_ESTIMATOR = re.compile(r"(coef|coefficients?|intercepts?)\d*$")
_ADAPTER = re.compile(r"\.lora_([AB])\.weight\d*$")


def is_literal(name: str) -> bool:
    return bool(_LITERAL.search(name) or _EPSILON.search(name))


def is_generated(name: str) -> bool:
    return bool(_GENERATED.match(name) or _LITERAL.search(name))


def is_fill(name: str) -> bool:
    return bool(_FILL.search(name))


def is_torch_literal(name: str) -> bool:
    return bool(_TORCH_LITERAL.search(name))


def is_layer_result(name: str) -> bool:
    return bool(_LAYER_RESULT.fullmatch(name))


def is_authors(name: str) -> bool:
    """Whether the model's author chose this name, rather than an exporter."""
    return not (is_generated(name) or is_fill(name) or _FOLDED.fullmatch(name))


def is_parameter(name: str) -> bool:
    return bool(_PARAMETER.search(name)) or is_gain(name)


def is_gain(name: str) -> bool:
    return bool(_GAIN.search(name))


def is_measure(name: str) -> bool:
    """Whether it is called after something that is measured on data."""
    return bool(_MEASURE.search(name))


def is_statistic(name: str) -> bool:
    return bool(_STATISTIC.search(name))


def is_estimator_weight(name: str) -> bool:
    return bool(_ESTIMATOR.search(name))


def adapter_factor(name: str) -> str:
    """Which of a LoRA adapter's two factors this is, "A" or "B"; empty for any other tensor."""
    return found[1] if (found := _ADAPTER.search(name)) else ""


def is_adapter_dropout(name: str) -> bool:
    """Whether this is the rate of dropout on a LoRA adapter's input."""
    return bool(re.search(r"\.lora_dropout\d*$", name))
