"""The models of exports.py, and the check of their rows that owes nothing to opserve."""
