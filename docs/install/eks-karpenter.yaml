# Nodes with one 48 GB card each, for slices of 10 gb.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: sliced
spec:
  template:
    metadata:
      labels:
        muster.dev/gpu-slicing: mps
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [g6e.2xlarge]}
      taints:
        - {key: nvidia.com/gpu, effect: NoSchedule}
---
apiVersion: karpenter.sh/v1alpha1
kind: NodeOverlay
metadata:
  name: sliced
spec:
  requirements:
    - {key: karpenter.sh/nodepool, operator: In, values: [sliced]}
  capacity:
    nvidia.com/gpu-10gb: 4
