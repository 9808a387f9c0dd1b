"""What each op does to the batch axis, one family of ops a module."""
