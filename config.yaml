# For `serve run config.yaml`. Under `args` go the settings of `logprobe serve`, with underscores.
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
