"""The scikit-learn estimators, and the loop over epochs."""
