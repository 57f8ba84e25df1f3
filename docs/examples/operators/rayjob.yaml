# The head and the workers are one gang. The submitter comes once they are ready, and starts alone.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tune
spec:
  entrypoint: python -c "import ray; ray.init(); print(ray.cluster_resources())"
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          schedulerName: muster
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
            schedulerName: muster
            containers:
              - name: worker
                image: rayproject/ray
                resources:
                  limits: {cpu: 1, memory: 4Gi, nvidia.com/gpu: 1}
  submitterPodTemplate:
    spec:
      schedulerName: muster # Without this template, the default scheduler places the submitter.
      restartPolicy: Never
      containers:
        - name: submitter
          image: rayproject/ray
