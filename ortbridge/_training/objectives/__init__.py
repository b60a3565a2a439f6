"""What is minimised: losses, targets and how they join a model."""
