"""Finds attention in a graph, however it is written."""
