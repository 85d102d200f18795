"""One OpenAI-compatible endpoint over MLX and GGUF workers. Its modules are internal; use the command."""
