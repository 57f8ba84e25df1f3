# Two teams share up to 16 GPUs. Each can always get 4, and may borrow the rest while it is idle.
apiVersion: muster.dev/v1
kind: Queue
metadata:
  name: ml
spec:
  limit:
    nvidia.com/gpu: 16
---
apiVersion: muster.dev/v1
kind: Queue
metadata:
  name: research
spec:
  parent: ml
  guarantee:
    nvidia.com/gpu: 4
---
apiVersion: muster.dev/v1
kind: Queue
metadata:
  name: product
spec:
  parent: ml
  weight: 2
  namespaces: [serving] # Only this namespace may use it, and its pods need not name it.
  guarantee:
    nvidia.com/gpu: 4
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep
  labels:
    muster.dev/queue: research
  annotations:
    muster.dev/max-runtime: 2h # Lets the Job backfill capacity reserved for bigger gangs.
spec:
  schedulerName: muster
  restartPolicy: Never
  containers:
    - name: sweep
      image: busybox
      command: [sleep, "60"]
      resources:
        limits:
          nvidia.com/gpu: 6 # Two of these are borrowed.
