"""Trained runs: the `Run` interface and its two implementations, metrics, training and prediction."""
