"""The trainers: losses, update rules, the fused step and the estimators around it."""
