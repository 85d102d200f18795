"""What runs inside a worker process. Each worker imports only its engine and the standard library."""
