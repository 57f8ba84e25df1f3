{{- /*
Deleting a CRD deletes every object of its kind, and these CRDs belong to other projects.

When Helm can see the cluster, a missing CRD is created by a hook and an existing one is left out.
A hook is no part of the release, so no upgrade, rollback or uninstall ever touches the CRD.

A tool that only renders sees no cluster, and may delete a hook before it runs it again. It gets
ordinary objects, marked in each tool's own way as never to be pruned.

Helm's crds/ folder would not do: it has no switches, and an upgrade does not read it.
*/}}
{{- $seesCluster := lookup "v1" "Namespace" "" "default" }}
{{- range $dialect, $wanted := omit .Values.crds "queues" }}
{{- $crd := $.Files.Get (printf "podgroups/%s.yaml" $dialect) | fromYaml }}
{{- if and $wanted (not (lookup $crd.apiVersion $crd.kind "" $crd.metadata.name)) }}
---
apiVersion: {{ $crd.apiVersion }}
kind: {{ $crd.kind }}
metadata:
  name: {{ $crd.metadata.name }}
  annotations:
    {{- if $seesCluster }}
    helm.sh/hook: pre-install,pre-upgrade
    {{- end }}
    {{- include "muster.neverPruned" . | nindent 4 }}
    {{- with $crd.metadata.annotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec: {{- toYaml $crd.spec | nindent 2 }}
{{- end }}
{{- end }}
