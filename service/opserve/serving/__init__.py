"""Which models are served, and how requests reach their workers."""
