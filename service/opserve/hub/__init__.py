"""Turns a repository of the Hugging Face hub into one graph, in a process other than the server's."""
