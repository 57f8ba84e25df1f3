{{- $used := list .Values.priorityClassName (and .Values.agent.enabled .Values.agent.priorityClassName) }}
{{- $classes := list }}
{{- range list "system-cluster-critical" "system-node-critical" }}
{{- if has . $used }}
{{- $classes = append $classes . }}
{{- end }}
{{- end }}
{{- if and .Values.criticalPodQuota $classes }}
# GKE admits pods of these classes only where a quota covers them. This one is meant to limit nothing.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "muster.metadata" . | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}
{{- end }}
