"""Talks to workers: the HTTP client that carries their tokens, and the code that reads their replies and errors."""
