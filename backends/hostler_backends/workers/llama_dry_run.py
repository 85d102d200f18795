"""The dry run on llama-cpp-python: llama.cpp makes a model and a context with no memory behind them, and logs both.

It takes the model's path, the context and the batch size.
"""

import os
import sys

import llama_cpp
from llama_cpp._logger import set_verbose


def main() -> None:
    path, context, batch = sys.argv[1:]
    set_verbose(True)
    llama_cpp.llama_backend_init()

    model_params = llama_cpp.llama_model_default_params()
    model_params.no_alloc = True
    model_params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), model_params)
    if not model:
        sys.exit(1)

    context_params = llama_cpp.llama_context_default_params()
    context_params.n_ctx = int(context)
    context_params.n_batch = int(batch)
    context_params.n_ubatch = int(batch)
    llama_cpp.llama_init_from_model(model, context_params)


if __name__ == "__main__":
    main()
