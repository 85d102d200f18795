"""Talking to a worker: an HTTP client for the token path, and what its replies mean."""
