{{/* The name of the release's objects, and of its Lease. */}}
{{- define "muster.name" -}}
{{ contains "muster" .Release.Name | ternary .Release.Name (print .Release.Name "-muster") }}
{{- end }}

{{/* Release names are unique only within a namespace, so cluster-scoped objects carry both. */}}
{{- define "muster.clusterName" -}}
{{ include "muster.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "muster.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "muster.selectorLabels" -}}
app.kubernetes.io/name: muster
app.kubernetes.io/component: scheduler
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "muster.labels" -}}
{{ include "muster.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "muster.metadata" -}}
name: {{ include "muster.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "muster.labels" . | nindent 2 }}
{{- end }}

{{- define "muster.neverPruned" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}

{{- define "muster.serviceAccount" -}}
name: {{ include "muster.name" . }}
namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- define "muster.agent.selectorLabels" -}}
app.kubernetes.io/name: muster
app.kubernetes.io/component: agent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "muster.agent.labels" -}}
{{ include "muster.agent.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "muster.agent.metadata" -}}
name: {{ include "muster.name" . }}-agent
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "muster.agent.labels" . | nindent 2 }}
{{- end }}

{{/* A policy's binding and the head of the policy, whose spec follows. Takes (list $ suffix). */}}
{{- define "muster.policy" -}}
{{- $root := first . }}
{{- $name := print (include "muster.clusterName" $root) "." (last .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "muster.labels" $root | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "muster.labels" $root | nindent 4 }}
{{- end }}

{{/* Plugins may add actions, so only a name that is one slip from a built-in one is refused. */}}
{{- define "muster.checkActions" -}}
{{- $builtIn := list "allocate" "consolidate" "preempt" "reclaim" "reserve" -}}
{{- $known := $builtIn -}}
{{- range .configurations }}{{ $known = append $known .name }}{{ end -}}
{{- range $listed := splitList "," (.actions | default "") -}}
  {{- $name := trim $listed -}}
  {{- range $meant := ternary list $builtIn (has $name $known) -}}
    {{- range $at := until (len $meant) -}}
      {{- $before := substr 0 $at $meant -}}
      {{- $letter := substr $at (add1 $at | int) $meant -}}
      {{- $after := substr (add1 $at | int) -1 $meant -}}
      {{- $swapped := print (trunc 1 $after) $letter (regexReplaceAll "^." $after "") -}}
      {{- $slips := printf "(?i)^%s((.?|.%s|%s.)%s|%s)$" $before $letter $letter $after $swapped -}}
      {{- if regexMatch $slips $name -}}
        {{- fail (printf "config.actions names %q: did you mean %q? If it is a plugin's action, list it in config.configurations too." $name $meant) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
