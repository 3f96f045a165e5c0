apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
  # KubeRay points this Service at one cluster only, and moves it at an upgrade. Only ingress pods ever enter it.
  serveService:
    metadata: {name: outrider}
  excludeHeadPodFromServeSvc: true
  rayClusterConfig:
    rayVersion: "2.61.0"
    # KubeRay makes the token, and keeps it in a Secret.
    authOptions:
      mode: token
    # KubeRay ignores a change to a group's `replicas`. So pods follow the Serve config's `num_replicas` instead.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      resources:
        requests: {cpu: 100m, memory: 512Mi}
        limits: {memory: 512Mi}
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      # With no CPUs to book, the head runs nothing of ours but the Supervisor.
      rayStartParams:
        num-cpus: "0"
        object-store-memory: &object-store "268435456"
        dashboard-host: 0.0.0.0
      template:
        metadata:
          labels: {app: outrider, component: head}
        spec:
          # shutdown_timeout (30) < Ray's drain (45, below) < this. Raise all three together.
          terminationGracePeriodSeconds: &grace 60
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            # Otherwise each start would walk the whole model cache.
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image outrider:0.1.0
              securityContext: *container-security
              env:
                - &drain {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "45"}
                - &haproxy {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # By default, HAProxy cuts streams 120 s after each change of replicas.
                - &long-streams {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                # By default it logs to a syslog that a pod does not have.
                - &haproxy-log {name: RAY_SERVE_HAPROXY_LOG_TARGET, value: stderr}
                # Starts that a replica may lose, as to evictions, before Serve gives up on it. The default is 3.
                - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: "20"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              # These ask Ray's agent about the node, never about the model: one that loads or rebuilds is not killed.
              startupProbe: &startup
                httpGet: &node-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &liveness
                httpGet: *node-health
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe: &node-readiness
                httpGet: *node-health
                periodSeconds: 10
                timeoutSeconds: 5
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              volumeMounts:
                - &shared-memory {name: shared-mem, mountPath: /dev/shm}
          volumes:
            - &small-shared-memory {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
    workerGroupSpecs:
      # An ingress holds what is needed to resume a stream, so it lives apart from the pods that it must outlive.
      - groupName: ingress
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams:
          num-cpus: "0"
          object-store-memory: *object-store
          resources: '"{\"ingress\": 1}"'
        template:
          metadata:
            labels: {app: outrider, component: ingress}
          spec:
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: *grace
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: *image
                securityContext: *container-security
                env:
                  - *drain
                  - *haproxy
                  - *long-streams
                  # An ingress then writes to its sockets itself, and needs no limit on its events.
                  - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                  - *haproxy-log
                  - name: VLLM_API_KEY
                    valueFrom:
                      secretKeyRef: {name: outrider, key: VLLM_API_KEY, optional: true}
                ports:
                  - {name: serve, containerPort: 8000}
                # While the model loads, the ingress answers 503.
                startupProbe:
                  httpGet: {path: /health, port: 8000}
                  periodSeconds: 2
                  timeoutSeconds: 5
                  failureThreshold: 1000000
                livenessProbe: *liveness
                # Serve's proxy fails this once its node drains.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                  periodSeconds: 2
                  timeoutSeconds: 5
                  failureThreshold: 2
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
                volumeMounts:
                  - *shared-memory
            volumes:
              - *small-shared-memory
      - groupName: model
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams:
          object-store-memory: *object-store
        template:
          metadata:
            labels: {app: outrider, component: model}
          spec:
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: *grace
            securityContext: *pod-security
            # Nothing opens this gate. It keeps these pods out of the Service: a stream through one would end with it.
            readinessGates:
              - conditionType: outrider/takes-client-traffic
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                securityContext: *container-security
                env:
                  - *drain
                  - *haproxy
                  - *long-streams
                  - *haproxy-log
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: {name: outrider, key: HF_TOKEN, optional: true}
                startupProbe: *startup
                livenessProbe: *liveness
                readinessProbe: *node-readiness
                # KubeRay tells Ray of these CPUs and GPUs. A data-parallel group must fit in one pod.
                resources:
                  requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - *shared-memory
                  - {name: cache, mountPath: /cache}
                  - {name: kernels, mountPath: /cache/triton}
                  - {name: hangs, mountPath: /cache/outrider/hangs}
            volumes:
              # For NCCL, UCX and grammar masks. A container's default of 64 MiB ends in a bus error.
              - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
              - {name: cache, persistentVolumeClaim: {claimName: outrider-cache}}
              # Triton's cache fails on a network volume when several hosts compile at once.
              - {name: kernels, emptyDir: {}}
              - {name: hangs, persistentVolumeClaim: {claimName: outrider-hangs}}
