"""The one way from a model to sessions and to exported derivatives."""
