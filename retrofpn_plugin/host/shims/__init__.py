"""Replacements for the compiled dependencies of Pointcept. Each covers only the calls that Pointcept makes.

`selection` decides which are needed, `installation` makes them importable, and the other modules implement one each.
"""
