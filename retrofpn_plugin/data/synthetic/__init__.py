"""Synthetic scenes and shapes, which need no download."""
