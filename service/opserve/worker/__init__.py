"""The process that hosts one model or one build, and the handle on it."""
