# For `logprobe serve --config config.yaml`, or Ray's `serve run config.yaml`; read
# docs/deployment.md before the latter. Under `args` go the flags of `logprobe serve`, with
# underscores.
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: logprobe
    import_path: serve_app:build
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          min_replicas: 1
          max_replicas: 1
