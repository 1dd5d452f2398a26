"""Reads an FX graph as a program for the planner."""
