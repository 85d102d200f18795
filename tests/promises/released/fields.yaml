POST /hostler/load:
  worker: {id: text, model: text, variant: text, format: text, engine: text, state: text, pid: number, in_flight: number,
    parallel: number, context: number, memory_bytes: number}

POST /v1/chat/completions:
  id: text
  object: text
  created: number
  model: text
  choices:
  - logprobs: any
    message: {role: text, content: text}
    index: number
    finish_reason: text
  usage:
    prompt_tokens: number
    completion_tokens: number
    total_tokens: number
    prompt_tokens_details: {cached_tokens: number}

POST /v1/completions:
  id: text
  object: text
  created: number
  model: text
  choices:
  - {logprobs: any, text: text, index: number, finish_reason: text}
  usage:
    prompt_tokens: number
    completion_tokens: number
    total_tokens: number
    prompt_tokens_details: {cached_tokens: number}

POST /v1/embeddings:
  object: text
  model: text
  data:
  - object: text
    index: number
    embedding: [number]
  usage: {prompt_tokens: number}

POST /v1/rerank:
  model: text
  results:
  - {index: number, relevance_score: number}

POST /v1/responses:
  id: text
  object: text
  created_at: number
  store: flag
  truncation: text
  model: text
  instructions: any
  max_output_tokens: any
  metadata: any
  parallel_tool_calls: flag
  temperature: any
  top_p: any
  top_logprobs: any
  tools: any
  tool_choice: text
  text:
    format: {type: text}
  reasoning: {effort: any, summary: any}
  status: text
  output:
  - id: text
    type: text
    role: text
    status: text
    content:
    - {type: text, text: text, annotations: any, logprobs: any}
  error: any
  incomplete_details: any
  usage:
    input_tokens: number
    input_tokens_details: {cached_tokens: number, cache_write_tokens: number}
    output_tokens: number
    output_tokens_details: {reasoning_tokens: number}
    total_tokens: number
  completed_at: number

POST /v1/messages:
  id: text
  type: text
  role: text
  model: text
  content:
  - {type: text, text: text}
  stop_reason: text
  stop_sequence: any
  usage:
    input_tokens: number
    cache_creation_input_tokens: number
    cache_read_input_tokens: number
    output_tokens: number
    output_tokens_details: {thinking_tokens: number}

POST /v1/messages/count_tokens: {input_tokens: number}

POST /api/chat:
  model: text
  created_at: text
  message: {role: text, content: text}
  done: flag
  done_reason: text
  total_duration: number
  load_duration: number
  prompt_eval_count: number
  prompt_eval_duration: number
  eval_count: number
  eval_duration: number

POST /api/generate: {model: text, created_at: text, response: text, done: flag, done_reason: text, total_duration: number,
  load_duration: number, prompt_eval_count: number, prompt_eval_duration: number, eval_count: number, eval_duration: number}

POST /api/embed:
  model: text
  embeddings:
  - [number]
  total_duration: number
  load_duration: number
  prompt_eval_count: number

POST /api/embeddings:
  embedding: [number]

POST /api/show:
  modelfile: text
  parameters: text
  template: text
  details:
    parent_model: text
    format: text
    family: text
    families: [text]
    parameter_size: text
    quantization_level: text
  model_info: {general.architecture: text, general.basename: text, llama.context_length: number, general.parameter_count: number,
    llama.embedding_length: number}
  capabilities: [text]
  modified_at: text

GET /api/tags:
  models:
  - name: text
    model: text
    size: number
    digest: text
    details:
      parent_model: text
      format: text
      family: text
      families: [text]
      parameter_size: text
      quantization_level: text
    modified_at: text

GET /api/ps:
  models:
  - name: text
    model: text
    size: number
    digest: text
    details: {parent_model: text, format: text, family: text, families: any, parameter_size: text, quantization_level: text}
    size_vram: number
    context_length: number
    expires_at: text

GET /api/version: {version: text}

GET /v1/models:
  object: text
  data:
  - id: text
    object: text
    created: number
    owned_by: text
    formats: [text]

GET /v1/models/NAME:
  id: text
  object: text
  created: number
  owned_by: text
  formats: [text]
  root: text
  variants: [text]

GET /v1/models, from Anthropic's clients:
  object: text
  data:
  - id: text
    object: text
    created: number
    owned_by: text
    formats: [text]
    type: text
    display_name: text
    created_at: text
    lifecycle: text
    max_input_tokens: number
  has_more: flag

GET /v1/models/NAME, from Anthropic's clients:
  id: text
  object: text
  created: number
  owned_by: text
  formats: [text]
  type: text
  display_name: text
  created_at: text
  lifecycle: text
  max_input_tokens: number
  root: text
  variants: [text]

GET /health: {status: text}

GET /hostler/status:
  memory: {budget_bytes: number, reserved_bytes: number}
  models:
  - name: text
    aliases: [text]
    variants:
    - {format: text, quantization: text, bits_per_weight: number, pinned_name: text, key: text, engine: text, source: text,
      context: number, parallel: number, replicas: number, task: text, weights_bytes: number, memory_bytes: number,
      fits: flag, problem: any}
  workers:
  - {id: text, model: text, variant: text, format: text, engine: text, state: text, pid: number, in_flight: number,
    parallel: number, context: number, memory_bytes: number}
  servers:
  - {name: text, url: text, problem: any}
  config_problem: any
  tasks: number
  queued: number

GET /hostler/requests:
  requests:
  - id: text
    time: number
    api: text
    model: text
    format: text
    worker: text
    reason: text
    outcome: text
    error: any
    seconds: {queue: number, load: number, prefill: number, decode: number}
    ttft_seconds: number
    tokens_per_second: number
    prompt_tokens: number
    cached_tokens: number
    output_tokens: number

GET /hostler/logs:
  lines:
  - {number: number, time: number, model: text, source: text, text: text}
  last: number

hostler status:
  memory: {budget_bytes: number, reserved_bytes: number}
  models:
  - name: text
    aliases: [text]
    variants:
    - {format: text, quantization: text, bits_per_weight: number, pinned_name: text, key: text, engine: text, source: text,
      context: number, parallel: number, replicas: number, task: text, weights_bytes: number, memory_bytes: number,
      fits: flag, problem: any}
  workers:
  - {id: text, model: text, variant: text, format: text, engine: text, state: text, pid: number, in_flight: number,
    parallel: number, context: number, memory_bytes: number}
  servers:
  - {name: text, url: text, problem: any}
  config_problem: any
  tasks: number
  queued: number

POST /hostler/unload:
  unloaded: [text]

hostler models:
  budget_bytes: number
  models:
  - name: text
    aliases: [text]
    variants:
    - {format: text, quantization: text, bits_per_weight: number, pinned_name: text, key: text, engine: text, source: text,
      context: number, parallel: number, replicas: number, task: text, weights_bytes: number, memory_bytes: number,
      fits: flag, problem: any}
  skipped:
  - {path: text, reason: text}

hostler inspect:
  path: text
  format: text
  architecture: text
  task: text
  vision: flag
  context_length: number
  quantization: text
  quantization_meaning: text
  parameters: number
  bits_per_weight: number
  weights_bytes: number
  tensor_types:
    Q8_0: {parameters: number, bytes: number}
  engine: text
  parallel: number
  context: number
  kv_bits: number
  kv_cache_bytes: number
  memory_bytes: number
  fits: flag
  budget_bytes: number
  estimates:
  - {context: number, kv_bits: number, kv_cache_bytes: number, memory_bytes: number, fits: flag}

hostler bench:
  version: number
  results:
  - model: text
    asked_as: text
    key: text
    format: text
    quantization: any
    engine: text
    bits_per_weight: any
    memory_bytes: number
    load_seconds: number
    levels:
    - {concurrency: number, ttft_p50_seconds: number, ttft_p95_seconds: number, prefill_tokens_per_second: number,
      decode_tokens_per_second: number, total_tokens_per_second: number, one_after_another: flag}
    prompt_tokens: number
    output_tokens: number
    rounds: number
    measured_at: text
