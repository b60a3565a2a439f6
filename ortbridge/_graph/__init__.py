"""Reading, normalising, building and writing graphs."""
