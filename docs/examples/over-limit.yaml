# The quorum is above Muster's limit for one gang.
apiVersion: batch/v1
kind: Job
metadata:
  name: huge
spec:
  parallelism: 1
  completions: 1
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels:
        muster.dev/pod-group: huge
      annotations:
        muster.dev/min-member: "30000"
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
