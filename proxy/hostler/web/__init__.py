"""HTTP: the guards, the routes and the server."""
