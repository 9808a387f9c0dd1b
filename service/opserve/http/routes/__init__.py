"""Holds every route of the server but inference, one topic a module."""
