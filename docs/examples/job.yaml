apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  parallelism: 4
  completions: 4
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        muster.dev/pod-group: train # All four pods start together, or none does.
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: train
          image: busybox
          command: [sleep, "60"]
          resources:
            limits:
              nvidia.com/gpu: 1
