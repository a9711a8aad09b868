"""Grouping and pairing runs, statistics, tables and the HTML page."""
