apiVersion: v1
kind: ServiceAccount
metadata: {{- include "muster.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "muster.clusterName" . }}
  labels: {{- include "muster.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, resourcequotas]
    verbs: [list, watch]
  # To ask a node's agent for a size of slice. An admission policy allows no other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # No such objects exist. The admission policy on Bindings lets through those who have this right.
  - apiGroups: [muster.dev]
    resources: [placements]
    verbs: [create]
  # Muster reads a pod back when a bind's outcome is unknown, and deletes pods to release a gang.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, get, delete]
  - apiGroups: [""]
    resources: [pods/binding, events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # What Muster tells each namespace of its own work. Server-side apply creates it.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [muster-status]
    verbs: [get, list, create, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [list, watch, patch]
  # From Kubernetes 1.36, writing an allocation also takes the right to `binding`.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status, resourceclaims/binding]
    verbs: [patch]
  # Muster patches a Job to suspend it on eviction, and to resume it on admission.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, patch]
  - apiGroups: [muster.dev]
    resources: [queues]
    verbs: [list, watch]
  - apiGroups: [muster.dev]
    resources: [queues/status]
    verbs: [patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  {{- if .Values.gangsFromOwners }}
  # Muster patches a suspended owner to resume it on admission.
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch, patch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch, patch]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, tfjobs, mpijobs], verbs: [list, watch, patch]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs], verbs: [list, watch, patch]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [list, watch, patch]}
  - {apiGroups: [ray.io], resources: [rayservices], verbs: [list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.provisioningRequests }}
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [provisioningrequests]
    verbs: [list, watch, create, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [create, delete]
  {{- end }}
  # Every dialect, whatever `crds` says: another project may install its CRD at any time.
  - apiGroups: &dialects
      - scheduling.godel.kubewharf.io
      - scheduling.sigs.k8s.io
      - scheduling.volcano.sh
      - scheduling.x-k8s.io
    resources: [podgroups]
    verbs: [list, watch, patch]
  - apiGroups: *dialects
    resources: [podgroups/status]
    verbs: [patch]
  - {apiGroups: [scheduling.k8s.io, scheduling.run.ai], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io, scheduling.run.ai], resources: [podgroups/status], verbs: [patch]}
  - {apiGroups: [kai.scheduler], resources: [topologies], verbs: [list, watch]}
  - {apiGroups: [topology.volcano.sh], resources: [hypernodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "muster.clusterName" . }}
  labels: {{- include "muster.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "muster.clusterName" . }}
subjects:
  - kind: ServiceAccount
    {{- include "muster.serviceAccount" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "muster.metadata" . | nindent 2 }}
rules:
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "muster.name" . }}]
    verbs: [get, update]
  # Muster creates these by server-side apply, which RBAC can limit to one name.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [muster-schedulers]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "muster.name" . }}-usage, {{ include "muster.name" . }}-gpu-hours]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "muster.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "muster.name" . }}
subjects:
  - kind: ServiceAccount
    {{- include "muster.serviceAccount" . | nindent 4 }}
---
# What `muster explain` and `muster simulate --from-cluster` need to plan. It is bound to no one,
# since it shows every namespace's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "muster.clusterName" . }}.viewer
  labels: {{- include "muster.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, pods, resourcequotas, persistentvolumeclaims, persistentvolumes]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
    verbs: [list]
  - apiGroups: [resource.k8s.io]
    resources:
      [deviceclasses, devicetaintrules, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list]
  - {apiGroups: [batch], resources: [jobs], verbs: [list]}
  - {apiGroups: [muster.dev], resources: [queues], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
  - apiGroups:
      - scheduling.godel.kubewharf.io
      - scheduling.sigs.k8s.io
      - scheduling.volcano.sh
      - scheduling.x-k8s.io
      - scheduling.k8s.io
      - scheduling.run.ai
    resources: [podgroups]
    verbs: [list]
  - {apiGroups: [kai.scheduler], resources: [topologies], verbs: [list]}
  - {apiGroups: [topology.volcano.sh], resources: [hypernodes], verbs: [list]}
  {{- if .Values.gangsFromOwners }}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, tfjobs, mpijobs], verbs: [list]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs], verbs: [list]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [list]}
  - {apiGroups: [ray.io], resources: [rayservices], verbs: [list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
  {{- end }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [muster-schedulers], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [muster-status], verbs: [get, list]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "muster.name" . }}-usage, {{ include "muster.name" . }}-gpu-hours]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "muster.name" . }}]
    verbs: [get]
