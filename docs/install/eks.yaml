# EKS with the accelerated AL2023 AMI, whose default runtime is NVIDIA's.
gangsFromOwners: true
priorityClassName: system-cluster-critical
agent:
  deviceListStrategy: envvar
  detectRuntimeClass: false
