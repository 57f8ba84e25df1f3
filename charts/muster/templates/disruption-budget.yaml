apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "muster.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "muster.selectorLabels" . | nindent 6 }}
