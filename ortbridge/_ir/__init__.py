"""Our own graphs: values, types, dimensions, the builder, folding and inference."""

from . import builder, image_types, standard_types, window_types  # noqa: F401 (they register themselves)
