"""From a file to a graph: upgrades, expansions and training modes."""
