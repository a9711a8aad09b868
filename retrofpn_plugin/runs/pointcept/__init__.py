"""Reads the run directories that Pointcept writes."""
