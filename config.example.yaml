# Hostler runs without a config. To have one, copy this to ~/.config/hostler/config.yaml and run `hostler check`.
# Every key is optional. docs/configuration.md lists them all. Lines that start with "#-" are examples to switch on.

version: 1

# "localhost" is 127.0.0.1 and ::1. Any other address needs api_keys, or open_to_network.
listen: localhost:7420

# One budget for all workers: auto, a size such as 24GiB, or a share such as 75%.
memory: auto

# A request that has waited this long for memory makes busy models finish up and leave.
swap_after: 10s

# Serve the models of Hugging Face's, LM Studio's, llama.cpp's and Ollama's folders: true, false, or further folders.
discover: true

# Disk for conversations' KV caches, so that they outlast a swap or a crash. They hold your prompts; 0 turns them off.
saved_caches: 10GiB

# ${NAME} reads the environment. Quote it inside [ ] or { }.
#-api_keys: ["${HOSTLER_KEY}"]

# How long the records of requests are kept. They hold no prompt or reply.
history: 30d

# Any variant setting can stand here. A model's value overrides it, and a variant's own overrides both.
defaults:
  idle_unload: 15m

models:
  # The short form: a name and one source. A source is a GGUF file, an MLX folder or a Hugging Face repo.
  tiny: HuggingFaceTB/SmolLM2-135M-Instruct

  # One name in both formats. Clients ask for qwen3-8b, or one of qwen3-8b:mlx, qwen3-8b:gguf, qwen3-8b:q4_k_m.
#-  qwen3-8b:
#-    aliases: [gpt-4o, "claude-*"]
#-    prefer: [mlx, gguf]           # or fastest, after `hostler bench qwen3-8b`
#-    context: 32768                # tokens that one request may use
#-    variants:
#-      - source: mlx-community/Qwen3-8B-4bit
#-      - source: ~/models/Qwen3-8B-Q4_K_M.gguf
#-        engine: llama-server      # the default if it is installed; else llama-cpp-python
#-        replicas: 2               # at most; the second starts when the first is full
#-        parallel: 4               # requests that one worker takes at once
#-        kv_bits: 8
#-        speculate: ngram          # what drafts tokens: auto, off, ngram, mtp or a small model's source
#-        preload: true             # start at launch
#-        pinned: true              # never unloaded by Hostler's own choice
#-        stall_timeout: 60s        # a busy worker that shows no progress for this long is hung
#-        resume: any_variant       # who may finish a reply that breaks here; or same_variant, or never
#-        args: [--flash-attn, "on"]
#-      - server: studio            # the same model on another machine, under its name there
#-        model: Qwen3-8B-MLX-4bit
#-        format: mlx

  # Any OpenAI-compatible program. No shell runs the command, and Hostler chooses the port.
#-  custom:
#-    command: my-server --host 127.0.0.1 --port ${PORT}
#-    memory: 4GiB
#-    continues: true               # it goes on with a trailing assistant message, so its replies can be resumed

# Servers that someone else runs. Their models are also served under their own names.
#-servers:
#-  studio: {url: "http://studio.local:8000", api_key: "${STUDIO_KEY}"}
