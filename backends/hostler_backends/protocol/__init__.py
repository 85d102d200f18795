"""What is said to a worker and what it answers: OpenAI's protocol, and the parts of llama-server's that add to it."""
