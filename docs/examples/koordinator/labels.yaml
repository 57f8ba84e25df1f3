# A gang in the lightweight labels, which need no CRD.
apiVersion: batch/v1
kind: Job
metadata:
  name: labelled
spec:
  parallelism: 2
  completions: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels:
        pod-group.scheduling.sigs.k8s.io/name: labelled
        pod-group.scheduling.sigs.k8s.io/min-available: "2"
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
