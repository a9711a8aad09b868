"""Starts and resumes the Pointcept runs of `retrofpn compare`."""
