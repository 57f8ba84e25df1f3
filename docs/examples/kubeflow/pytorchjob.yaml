# For training-operator v1, started with --gang-scheduler-name=muster.
# If Muster runs with --gangs-from-owners, `schedulerName: muster` in each template does instead.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: all-reduce
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure # With Never, an evicted pod fails the job.
      template: &template
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch
              command:
                - python
                - -c
                - import torch.distributed as d; d.init_process_group("gloo"); d.barrier()
              resources:
                limits: {nvidia.com/gpu: 1}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *template
