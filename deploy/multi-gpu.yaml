# Three models on a Ray cluster with eight GPUs: `serve deploy deploy/multi-gpu.yaml`.
# It listens on every interface, so it starts only if the nodes have LOGPROBE_API_KEY, as well as
# Ray's token (see docs/deployment.md).
# Checked against Ray's schema and logprobe's settings, but never run.
http_options:
  host: 0.0.0.0
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: logprobe
    import_path: serve_app:build
    args:
      max_ingress_replicas: 4
      models:
        # A GPU for each replica.
        - model: Qwen/Qwen2.5-7B-Instruct
          device: cuda
          max_model_len: 8192
          min_replicas: 1
          max_replicas: 4
          max_tokenizer_replicas: 4
        # One replica over two GPUs of one node.
        - model: Qwen/Qwen2.5-32B-Instruct
          device: cuda
          max_model_len: 8192
          tensor_parallel_size: 2
        # Half a GPU for each replica, and none while nobody uses it.
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cuda
          gpu_share: 0.5
          min_replicas: 0
          max_replicas: 4
