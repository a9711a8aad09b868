"""The sections and measurement utilities of tools/benchmark.py."""
