apiVersion: muster.dev/v1
kind: Queue
metadata:
  name: research
spec:
  limit:
    nvidia.com/gpu: 256
  provisioning:
    className: best-effort-atomic-scale-up.autoscaling.x-k8s.io
