# From the repository's root: docker build -f deploy/Dockerfile -t logprobe .
# This file has never been built.
FROM python:3.11-slim

# Triton compiles its launchers with gcc, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/logprobe/
COPY logprobe /opt/logprobe/logprobe
COPY serve_app /opt/logprobe/serve_app
COPY workers /opt/logprobe/workers
RUN pip install --no-cache-dir -c /opt/logprobe/constraints.txt /opt/logprobe

# `logprobe serve` sets these itself. They are here for nodes that KubeRay starts.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0 \
    RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0 \
    RAY_SERVE_USE_GRPC_BY_DEFAULT=1 \
    RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH=2147483647 \
    RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S=1 \
    RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S=60 \
    RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S=60 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1

RUN useradd --uid 1000 --create-home logprobe
USER logprobe
WORKDIR /home/logprobe
# A volume mounted on the cache takes this folder's owner. With the file, Ray does not query cloud
# metadata addresses.
RUN mkdir -p .cache/huggingface && echo '{}' > ray_bootstrap_config.yaml

EXPOSE 8000
# Unless it is given LOGPROBE_API_KEY, the server makes a key and prints it: see `docker logs`.
CMD ["logprobe", "serve", "--host", "0.0.0.0"]
