"""The code that runs inside Hostler's two Python workers: one over mlx-lm, and one over llama-cpp-python.

Both answer a subset of llama-server's HTTP API, so that the proxy can treat all three engines alike. A request goes:

    serving.py      reads it, and splits it into one request for each choice
    model.py        defines the `LoadedModel` that generates the tokens: mlx_model.py or llama_model.py
    reply.py        turns the tokens into OpenAI's deltas, which serving.py streams back

Both models use chat.py to prepare messages for a chat template, and constraint.py to follow a JSON schema or a required
call. markup.py and call_syntax.py describe how each family marks its reasoning and its tool calls, and parts.py reads a
reply by them. mlx_worker.py and llama_worker.py are the two programs.
mlx_dry_run.py and llama_dry_run.py are two more, which measure a model without loading it.
"""
