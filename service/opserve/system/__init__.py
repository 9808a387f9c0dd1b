"""Logging, and the limits of the machine. Every process uses them."""
