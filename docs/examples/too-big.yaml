# Three pods of 8 GPUs each: more than the two nodes of simulate/nodes.yaml can hold.
apiVersion: batch/v1
kind: Job
metadata:
  name: big
spec:
  parallelism: 3
  completions: 3
  template:
    metadata:
      labels:
        muster.dev/pod-group: big
    spec:
      schedulerName: muster
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 8}
