# OpenShift, with NVIDIA's GPU Operator, v25.10 or newer.
gangsFromOwners: true
priorityClassName: system-cluster-critical
agent:
  deviceListStrategy: cdi-cri
  runtimeClassName: nvidia
