apiVersion: scheduling.sigs.k8s.io/v1alpha1
kind: PodGroup
metadata:
  name: grouped
spec:
  minMember: 2
---
apiVersion: batch/v1
kind: Job
metadata:
  name: grouped
spec:
  parallelism: 2
  completions: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels:
        pod-group.scheduling.sigs.k8s.io: grouped
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
