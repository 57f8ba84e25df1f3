{{- $monitoring := .Values.monitoring | default dict }}
{{- /* Prometheus names the job after the Service, whose name is stricter than a release's. */}}
{{- $service := regexReplaceAll "^([0-9])" (include "muster.name" . | replace "." "-") "m${1}" }}
{{- $labels := merge (include "muster.labels" . | fromYaml) ($monitoring.labels | default dict) }}
{{- $metadata := dict "name" (include "muster.name" .) "namespace" .Release.Namespace "labels" $labels }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "muster.selectorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 10252, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "muster.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.interval | default "30s" }}
{{- end }}
{{- if $monitoring.alerts }}
{{- $selector := $monitoring.selector | default (printf "job=%q,namespace=%q" $service .Release.Namespace) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | replace "SELECTOR" $selector | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "muster.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  muster.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
