# Clients use this one. KubeRay's outrider-serve-svc also leads to the model's pods, whose streams would end with them.
apiVersion: v1
kind: Service
metadata:
  name: outrider
spec:
  selector: {app: outrider, component: ingress}
  ports:
    - {name: http, port: 8000, targetPort: serve}
