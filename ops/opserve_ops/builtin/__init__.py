"""The Python ops that opserve ships. Each module here is loaded, and imports its extra only when used."""
