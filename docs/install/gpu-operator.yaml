# Beside NVIDIA's GPU Operator, v25.10 or newer, with its defaults.
gangsFromOwners: true
agent:
  deviceListStrategy: cdi-cri
  runtimeClassName: nvidia
