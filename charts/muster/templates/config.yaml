{{- $config := .Values.config | default dict }}
{{- include "muster.checkActions" $config }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "muster.metadata" . | nindent 2 }}
data:
  config.yaml: | {{- toYaml $config | nindent 4 }}
