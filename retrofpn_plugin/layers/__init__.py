"""Modules and normalisation that the networks share."""
