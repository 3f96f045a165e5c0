# ReadWriteMany, since replicas share them, as do the old and the new cluster during an upgrade.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outrider-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outrider-hangs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
