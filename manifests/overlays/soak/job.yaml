# `kubectl logs job/outrider-soak` shows the report. The Job fails if the soak does.
apiVersion: batch/v1
kind: Job
metadata:
  name: outrider-soak
spec:
  backoffLimit: 0
  # The wait for the server's first download, the soak, and its last round.
  activeDeadlineSeconds: 10800
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: soak
          image: outrider:0.1.0
          args: [soak, "http://outrider:8000", --duration=3600, --concurrency=64, --timeout=3000]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
