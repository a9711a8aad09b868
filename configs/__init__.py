"""Pointcept configs that `retrofpn install-configs` copies beside the stock ones they extend."""
