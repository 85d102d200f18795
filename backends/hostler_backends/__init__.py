"""Model files, engines and worker processes. Internal to Hostler; knows nothing of clients."""
