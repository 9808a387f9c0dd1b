"""The one way in for every transport, and how requests reach a worker in batches."""
