# Rack a has one node, and rack b has two.
apiVersion: v1
kind: Node
metadata:
  name: a1
  labels: {example.com/rack: a}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: b1
  labels: {example.com/rack: b}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: b2
  labels: {example.com/rack: b}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
