# The queue's limit covers one of the two Jobs at a time.
apiVersion: muster.dev/v1
kind: Queue
metadata:
  name: research
spec:
  limit: {nvidia.com/gpu: 2}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels:
    muster.dev/queue: research
spec:
  suspend: true
  parallelism: 2
  completions: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels:
        muster.dev/pod-group: train
      annotations:
        muster.dev/simulated-runtime: 1h
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tune
  labels:
    muster.dev/queue: research
spec:
  suspend: true
  parallelism: 2
  completions: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels:
        muster.dev/pod-group: tune
      annotations:
        muster.dev/simulated-runtime: 1h
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
