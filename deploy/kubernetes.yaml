# One server on one GPU, from the Dockerfile's image. docs/deployment.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: compiled-lora
  labels: {app.kubernetes.io/name: compiled-lora}
spec:
  replicas: 1
  progressDeadlineSeconds: 2400  # longer than the start-up probe waits
  selector:
    matchLabels: {app.kubernetes.io/name: compiled-lora}
  template:
    metadata:
      labels: {app.kubernetes.io/name: compiled-lora}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      # The preStop pause, 600 s for open answers, and time for the engine to exit.
      terminationGracePeriodSeconds: 630
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          image: registry.example.com/compiled-lora:my-tag
          args:
            - Qwen/Qwen3-8B
            - --port=8000
            - --disable-access-log-for-endpoints=/health,/metrics
            - --lora-root=s3://my-bucket/adapters
            - --lora-disk-bytes=20000000000  # by default it follows the node's disk, not sizeLimit
          envFrom:
            # VLLM_API_KEY, and any of HF_TOKEN and the object store's credentials.
            - secretRef: {name: compiled-lora}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 64Gi, ephemeral-storage: 100Gi}
            limits: {nvidia.com/gpu: 1, memory: 64Gi}
          # The port opens once the engine is ready. 30 minutes cover a download and a cold start.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              # SIGTERM closes the port, so the Service must first stop sending to it.
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # The model's download, evicted adapters, and compiled code as it is loaded.
        - name: tmp
          emptyDir: {sizeLimit: 100Gi}
        # NCCL needs more than a container's 64 MiB for tensor parallelism, and so does Ray.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: compiled-lora
  labels: {app.kubernetes.io/name: compiled-lora}
spec:
  selector: {app.kubernetes.io/name: compiled-lora}
  ports:
    - {name: http, port: 8000, targetPort: http}
