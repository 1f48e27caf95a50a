"""Faster stand-ins for stock operators, above all on a CPU."""
