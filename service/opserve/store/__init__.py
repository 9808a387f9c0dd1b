"""Where models come from: stored versions and model folders."""
