"""Errors, atomic writes, versioned JSON, devices and memory."""
