# The second Job arrives while the first has every GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  creationTimestamp: "2030-01-31T09:00:00Z"
spec:
  parallelism: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        muster.dev/pod-group: train
        muster.dev/simulated-runtime: 1h
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: trainer
          resources:
            limits: {nvidia.com/gpu: 8}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tune
  creationTimestamp: "2030-01-31T09:10:00Z"
spec:
  parallelism: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        muster.dev/pod-group: tune
        muster.dev/simulated-runtime: 20m
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: trainer
          resources:
            limits: {nvidia.com/gpu: 4}
