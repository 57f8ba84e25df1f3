apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: workers
spec:
  minMember: 2
  minTaskMember: {worker: 2}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: workers
spec:
  parallelism: 2
  completions: 2
  podFailurePolicy: # An evicted pod does not count as a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        scheduling.k8s.io/group-name: workers
        volcano.sh/task-spec: worker
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
