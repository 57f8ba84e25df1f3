apiVersion: scheduling.k8s.io/v1beta1
kind: PodGroup
metadata:
  name: native
spec:
  schedulingPolicy:
    gang: {minCount: 2}
  disruptionMode: {all: {}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: native
spec:
  parallelism: 2
  completions: 2
  template:
    spec:
      schedulerName: muster
      schedulingGroup: {podGroupName: native}
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
