# research borrows the idle guarantee of product, which reclaims it ten minutes later.
apiVersion: muster.dev/v1
kind: Queue
metadata:
  name: research
spec:
  guarantee: {nvidia.com/gpu: 8}
---
apiVersion: muster.dev/v1
kind: Queue
metadata:
  name: product
spec:
  guarantee: {nvidia.com/gpu: 8}
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-0
  creationTimestamp: "2030-01-31T09:00:00Z"
  labels:
    muster.dev/queue: research
spec:
  schedulerName: muster
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      resources:
        limits: {nvidia.com/gpu: 8}
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-1
  creationTimestamp: "2030-01-31T09:01:00Z"
  labels:
    muster.dev/queue: research
spec:
  schedulerName: muster
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      resources:
        limits: {nvidia.com/gpu: 8}
---
apiVersion: v1
kind: Pod
metadata:
  name: serve
  creationTimestamp: "2030-01-31T09:10:00Z"
  labels:
    muster.dev/queue: product
spec:
  schedulerName: muster
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      resources:
        limits: {nvidia.com/gpu: 8}
