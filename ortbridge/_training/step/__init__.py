"""One training step as a graph, and the sessions that run it."""
