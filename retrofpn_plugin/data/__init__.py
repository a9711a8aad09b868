"""File formats, data set layouts, features, splits, tiling and synthetic data."""
