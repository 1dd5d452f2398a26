"""Writes a plan as a new FX graph."""
