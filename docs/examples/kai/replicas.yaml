apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata:
  name: serve
spec:
  minSubGroup: 2
  subGroups:
    - {name: a, minMember: 2}
    - {name: b, minMember: 2}
    - {name: c, minMember: 2}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: a
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      annotations: {pod-group-name: serve}
      labels: {kai.scheduler/subgroup-name: a}
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 2}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: b
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      annotations: {pod-group-name: serve}
      labels: {kai.scheduler/subgroup-name: b}
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 4}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: c
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      annotations: {pod-group-name: serve}
      labels: {kai.scheduler/subgroup-name: c}
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 4}
