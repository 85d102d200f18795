"""What runs inside our two worker processes. They share all but the model, and talk as llama-server does."""
