# Two spines, each with a rack 1 and a rack 2. Only two of those racks have two nodes.
apiVersion: v1
kind: Node
metadata:
  name: a1-0
  labels: {example.com/spine: a, example.com/rack: "1"}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: a1-1
  labels: {example.com/spine: a, example.com/rack: "1"}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: a2-0
  labels: {example.com/spine: a, example.com/rack: "2"}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: b1-0
  labels: {example.com/spine: b, example.com/rack: "1"}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: b2-0
  labels: {example.com/spine: b, example.com/rack: "2"}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: b2-1
  labels: {example.com/spine: b, example.com/rack: "2"}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "8"}
