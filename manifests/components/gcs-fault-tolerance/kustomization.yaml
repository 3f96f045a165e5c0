# Ray's state goes to your Redis, so that the workers serve on while the head is replaced.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: outrider, key: REDIS_PASSWORD}
