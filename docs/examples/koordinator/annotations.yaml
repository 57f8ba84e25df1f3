# A gang in annotations alone, which needs no CRD.
apiVersion: batch/v1
kind: Job
metadata:
  name: annotated
spec:
  parallelism: 2
  completions: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        gang.scheduling.koordinator.sh/name: annotated
        gang.scheduling.koordinator.sh/min-available: "2"
        gang.scheduling.koordinator.sh/mode: NonStrict
        gang.scheduling.koordinator.sh/waiting-time: 5m
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
