"""The code that runs inside Hostler's Python workers, over mlx-lm, mlx-vlm and llama-cpp-python.

All answer a subset of llama-server's HTTP API, so that the proxy can treat every engine alike. A chat goes:

    serving.py      reads it, and splits it into one request for each choice
    model.py        defines the `LoadedModel` that generates the tokens: mlx_model.py, vlm_model.py or llama_model.py
    reply.py        turns the tokens into OpenAI's deltas, which serving.py streams back

The models use chat.py to prepare messages for a chat template, and constraint.py to follow a JSON schema or a required
call. markup.py and call_syntax.py describe how each family marks its reasoning and its tool calls, and parts.py reads a
reply by them.

mlx-vlm's models that don't chat are in vlm_encoders.py and vlm_whisper.py, and vlm_serving.py serves them.

Each *_worker.py is a program. So is each *_dry_run.py, which measures a model without loading it.
"""
