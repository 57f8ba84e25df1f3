# For `muster simulate`: a node that is out from 12:00 to 14:00, and three pods that come at 09:00.
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  annotations: {muster.dev/maintenance: "2030-01-31T12:00:00Z/2030-01-31T14:00:00Z"}
status:
  allocatable: {nvidia.com/gpu: "8", pods: "110"}
---
apiVersion: v1
kind: Pod
metadata:
  name: two-hours
  creationTimestamp: "2030-01-31T09:00:00Z"
  annotations: {muster.dev/max-runtime: 2h}
spec:
  schedulerName: muster
  containers: [{name: main, image: busybox, resources: {limits: {nvidia.com/gpu: "1"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: six-hours
  annotations: {muster.dev/max-runtime: 6h}
spec:
  schedulerName: muster
  containers: [{name: main, image: busybox, resources: {limits: {nvidia.com/gpu: "1"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: open-ended
spec:
  schedulerName: muster
  containers: [{name: main, image: busybox, resources: {limits: {nvidia.com/gpu: "1"}}}]
