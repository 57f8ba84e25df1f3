apiVersion: v1
kind: Node
metadata: {name: n1}
status: {allocatable: {pods: "110"}}
---
apiVersion: v1
kind: Node
metadata: {name: n2}
status: {allocatable: {pods: "110"}}
---
apiVersion: example.com/v1
kind: Dataset
metadata: {name: images}
status: {copies: {n1: Failed}}
---
apiVersion: v1
kind: Pod
metadata:
  name: train
  annotations: {example.com/dataset: images}
spec:
  schedulerName: muster
  containers: [{name: main, image: train}]
---
apiVersion: v1
kind: Pod
metadata:
  name: typo
  annotations: {example.com/dataset: imgaes}
spec:
  schedulerName: muster
  containers: [{name: main, image: train}]
