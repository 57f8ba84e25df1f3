# For a KubeRay operator whose batch scheduler is scheduler-plugins. Muster must answer to the name
# scheduler-plugins-scheduler.
# If Muster runs with --gangs-from-owners, `schedulerName: muster` in each template does instead.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tune
  labels:
    ray.io/gang-scheduling-enabled: "true"
spec:
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: head
            image: rayproject/ray
            resources:
              limits: {cpu: 1, memory: 4Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: rayproject/ray
              resources:
                limits: {cpu: 1, memory: 4Gi, nvidia.com/gpu: 1}
