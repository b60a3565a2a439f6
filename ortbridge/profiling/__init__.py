"""See where the time goes, from the Python call down to the ONNX node."""

from .._events import Event, add_hook
from ._charts import plot_ort_profile
from ._models import profile_model
from ._ort_table import js_profile_to_dataframe
from ._profiler import Profiler
from ._python import profile, profile2df, profile2graph
from ._spreadsheets import export_table

__all__ = [
    "Event",
    "Profiler",
    "add_hook",
    "export_table",
    "js_profile_to_dataframe",
    "plot_ort_profile",
    "profile",
    "profile2df",
    "profile2graph",
    "profile_model",
]
