"""Training without Pointcept: one device, no config system, no hooks."""
