{{- /*
This CRD is Muster's own, so it is part of the release and is upgraded with it. Deleting it would
delete every Queue, so it carries each tool's mark for what must never be pruned.

A cluster has only one. If another release or a person made it, it is theirs and is left out.
*/}}
{{- $crd := .Files.Get "queues.yaml" | fromYaml }}
{{- $existing := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $marks := dig "metadata" "annotations" dict $existing }}
{{- $sameName := eq (get $marks "meta.helm.sh/release-name") .Release.Name }}
{{- $sameNamespace := eq (get $marks "meta.helm.sh/release-namespace") .Release.Namespace }}
{{- if and (dig "queues" true .Values.crds) (or (not $existing) (and $sameName $sameNamespace)) }}
apiVersion: {{ $crd.apiVersion }}
kind: {{ $crd.kind }}
metadata:
  name: {{ $crd.metadata.name }}
  annotations: {{- include "muster.neverPruned" . | nindent 4 }}
spec: {{- toYaml $crd.spec | nindent 2 }}
{{- end }}
