# GKE Standard. Sliced node pools also need the GPU Operator, v25.10 or newer.
gangsFromOwners: true
provisioningRequests: true
priorityClassName: system-cluster-critical
criticalPodQuota: true  # GKE refuses pods of the system-* classes without it.
agent:
  deviceListStrategy: cdi-cri
  runtimeClassName: nvidia
