# Two workers start together. If that has not happened in ten minutes, the group times out for good.
apiVersion: scheduling.godel.kubewharf.io/v1alpha1
kind: PodGroup
metadata:
  name: render
spec:
  minMember: 2
  scheduleTimeoutSeconds: 600
