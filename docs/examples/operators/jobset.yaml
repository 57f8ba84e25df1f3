# The launcher's Job is created only once the workers are ready, so Muster holds its room.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  failurePolicy:
    maxRestarts: 3 # An evicted pod fails its Job, and then all start again.
  successPolicy:
    operator: All
    targetReplicatedJobs: [launcher]
  replicatedJobs:
    - name: workers
      template:
        spec:
          parallelism: 2
          completions: 2
          backoffLimit: 0
          template:
            spec:
              schedulerName: muster
              containers:
                - name: worker
                  image: busybox
                  command: [sleep, infinity]
                  readinessProbe:
                    exec: {command: ["true"]}
                    initialDelaySeconds: 2
                  resources:
                    limits: {nvidia.com/gpu: 2}
    - name: launcher
      dependsOn:
        - {name: workers, status: Ready}
      template:
        spec:
          backoffLimit: 0
          template:
            spec:
              schedulerName: muster
              containers:
                - name: launcher
                  image: busybox
                  command: [sleep, "60"]
                  resources:
                    limits: {nvidia.com/gpu: 2}
