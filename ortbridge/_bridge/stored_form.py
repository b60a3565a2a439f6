"""What a saved module looks like: state-dict keys and pickled options. Later releases must read both."""

from __future__ import annotations

from typing import Any

from .._runtime.installation import ort

FORMAT_VERSION = 2
# What format 1 lacks.
LATER_FIELDS = {"loss": None, "transposed": (), "dtype": None, "recompute": False, "padding_mask": None}

_SCALAR_OPTIONS = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "log_severity_level",
    "use_deterministic_compute",
)
_ENUM_OPTIONS = ("execution_mode", "execution_order", "graph_optimization_level")

# A key must not be an attribute of the module that holds it. The list is frozen, as keys are stored.
_RESERVED = frozenset(
    """add_module apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
    extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half ipu load_state_dict
    modules mtia named_buffers named_children named_modules named_parameters parameters register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_post_hook register_load_state_dict_pre_hook
    register_module register_parameter register_state_dict_post_hook register_state_dict_pre_hook
    requires_grad_ set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad T_destination weights to_onnx input_names output_names""".split()  # noqa: SIM905
)


def state_key(name: str) -> str:
    """The ONNX name with percent-escapes where torch would object; `urllib.parse.unquote` undoes them."""
    key = name.replace("%", "%25").replace(".", "%2E")
    return f"%{ord(key[0]):02X}{key[1:]}" if key in _RESERVED or key.startswith("_") else key


def options_to_data(options: Any) -> dict[str, Any] | None:
    if options is None:
        return None
    return {name: getattr(options, name) for name in _SCALAR_OPTIONS} | {
        name: getattr(options, name).name for name in _ENUM_OPTIONS
    }


def options_from_data(data: dict[str, Any] | None) -> Any:
    if data is None:
        return None
    options = ort.SessionOptions()
    for name, value in data.items():
        setattr(options, name, getattr(type(getattr(options, name)), value) if name in _ENUM_OPTIONS else value)
    return options
