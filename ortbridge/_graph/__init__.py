"""Names that pickles of the first release refer to."""
