# Half of each node in simulate/nodes.yaml is in use when a pod of 8 GPUs arrives.
apiVersion: v1
kind: Pod
metadata: {name: notebook, creationTimestamp: "2030-01-01T00:00:00Z"}
spec:
  schedulerName: muster
  nodeName: gpu-2
  containers: [{name: main, image: main, resources: {limits: {nvidia.com/gpu: 4}}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat, creationTimestamp: "2030-01-01T00:00:00Z"}
spec:
  selector: {matchLabels: {app: chat}}
  template:
    metadata: {labels: {app: chat}}
    spec:
      schedulerName: muster
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [gpu-1]}]
      containers: [{name: main, image: main, resources: {limits: {nvidia.com/gpu: 4}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: train, creationTimestamp: "2030-01-01T01:00:00Z"}
spec:
  schedulerName: muster
  containers: [{name: main, image: main, resources: {limits: {nvidia.com/gpu: 8}}}]
