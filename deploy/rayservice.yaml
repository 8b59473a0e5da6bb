# For KubeRay 1.6 or later. Push the image of deploy/Dockerfile and name it below, create a
# ReadWriteMany volume claim named logprobe-cache, and then:
#   kubectl create secret generic logprobe --from-literal=api-key=KEY
#   kubectl apply -f deploy/rayservice.yaml
# `serveConfigV2` is checked against Ray's schema. The manifest has never been applied.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: logprobe
spec:
  # Above `request_timeout`. By default an upgrade deletes the old cluster after 60 s.
  rayClusterDeletionDelaySeconds: 660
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
              revision: a09a35458c702b33eeacc393d103063234e8bc28  # so both clusters of an upgrade agree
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
          terminationGracePeriodSeconds: 660
          securityContext: &owner {fsGroup: 1000}
          volumes: &volumes
            - {name: cache, persistentVolumeClaim: {claimName: logprobe-cache}}
          containers:
            - name: ray-head
              image: logprobe:0.2.0
              env: &environment
                - name: LOGPROBE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: logprobe, key: api-key}
              volumeMounts: &mounts  # models and compiled code
                - {name: cache, mountPath: /home/logprobe/.cache}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              livenessProbe: &node-probe
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 30
              # Not /ready: KubeRay deploys the application only once the head is ready.
              readinessProbe: *node-probe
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
            terminationGracePeriodSeconds: 660
            securityContext: *owner
            volumes: *volumes
            containers:
              - name: ray-worker
                image: logprobe:0.2.0
                env: *environment
                volumeMounts: *mounts
                livenessProbe: *node-probe
                readinessProbe:  # this node's proxy, which fails it while the node drains
                  httpGet: {path: /-/healthz, port: 8000}
                  timeoutSeconds: 5
                  failureThreshold: 1
                resources:
                  requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
