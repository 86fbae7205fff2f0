"""Return estimators and the training objectives."""
