"""Tests in a worker whether batching changes answers, by running requests both alone and merged."""
