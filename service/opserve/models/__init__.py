"""Decides in the server which models and versions are served, and loads and stops them."""
