# For KubeRay 1.6 or later. Push the image of deploy/Dockerfile, name it below, and then:
#   kubectl create secret generic logprobe --from-literal=api-key=KEY
#   kubectl apply -f deploy/rayservice.yaml
# `serveConfigV2` is checked against Ray's schema. The manifest has never been applied.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: logprobe
spec:
  serveConfigV2: |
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
            - model: Qwen/Qwen2.5-7B-Instruct
              device: cuda
              max_model_len: 8192
              min_replicas: 1
              max_replicas: 4
              max_tokenizer_replicas: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: logprobe:0.1.0
              env: &environment
                - name: LOGPROBE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: logprobe, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:  # the ingress replicas run here
                requests: {cpu: "8", memory: 16Gi}
                limits: {cpu: "8", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: logprobe:0.1.0
                env: *environment
                resources:
                  requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
