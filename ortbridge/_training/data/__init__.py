"""The user's data, checked against the model and read in batches."""
