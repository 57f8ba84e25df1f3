# Two copies of a model, each served by a leader and one worker. Each copy is a gang of its own.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      spec:
        schedulerName: muster
        containers:
          - name: model
            image: busybox
            command: [sleep, infinity]
            resources:
              limits: {nvidia.com/gpu: 1}
