{{- if .Values.config }}
{{- include "muster.checkActions" .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "muster.metadata" . | nindent 2 }}
data:
  config.yaml: | {{- toYaml .Values.config | nindent 4 }}
{{- end }}
