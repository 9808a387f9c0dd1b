"""Decides from a graph alone whether the rows of a batch stay independent."""
