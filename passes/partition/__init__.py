"""Cuts a graph into the parts that are planned apart."""
