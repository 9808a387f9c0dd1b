"""Every route but inference, by topic."""
