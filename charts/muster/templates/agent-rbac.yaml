{{- if .Values.agent.enabled }}
{{- $role := print (include "muster.clusterName" .) ".agent" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "muster.agent.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "muster.agent.labels" . | nindent 4 }}
rules:
  # RBAC cannot say "its own node". An admission policy does.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # OpenShift admits a pod with host paths only under this constraint.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "muster.agent.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ include "muster.name" . }}-agent
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
