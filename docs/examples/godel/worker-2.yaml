apiVersion: v1
kind: Pod
metadata:
  name: worker-2
  labels: {godel.bytedance.com/pod-group-name: render}
  annotations: {godel.bytedance.com/pod-group-name: render}
spec:
  schedulerName: godel-scheduler
  containers:
    - name: worker
      image: busybox
      command: [sleep, infinity]
