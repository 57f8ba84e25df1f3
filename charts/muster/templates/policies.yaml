{{- /* The API server evaluates these by itself, so they never depend on Muster being up. */}}
{{- if .Values.admissionPolicies }}
{{- $scheduler := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "muster.name" .) }}
{{- $written := list "muster.dev/gpu" "muster.dev/placement" "muster.dev/trace-id" | toJson }}
{{ include "muster.policy" (list . "nodes") }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-muster
      expression: request.userInfo.username in ["{{ $scheduler }}", "{{ $scheduler }}-agent"]
  variables:
    - name: byAgent
      expression: request.userInfo.username == "{{ $scheduler }}-agent"
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: changed
      expression: >-
        variables.after.filter(key, variables.before[?key] != variables.after[?key])
        + variables.before.filter(key, !(key in variables.after))
  validations:
    - message: Muster's agent may change only the node that its pod runs on
      expression: >-
        !variables.byAgent || object.metadata.name in
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - message: Muster may change nothing on a node but its own annotations
      expression: >-
        variables.changed.all(key, variables.byAgent
          ? key == "muster.dev/gpu-inventory"
          : key.startsWith("slices.muster.dev/"))
        && object.?spec == oldObject.?spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
---
{{- /* A Binding's annotations reach the pod without passing here, so no one is exempt. */}}
{{ include "muster.policy" (list . "annotations") }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status]
  variables:
    - name: changed
      expression: >-
        {{ $written }}.filter(key, object.metadata.?annotations[?key]
          != (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?key]))
  validations:
    - expression: size(variables.changed) == 0
      messageExpression: >-
        "only Muster writes the annotation " + variables.changed[0] + ", when it binds a pod"
---
{{ include "muster.policy" (list . "bindings") }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/binding, bindings]
  validations:
    - message: only Muster may put its annotations on a Binding
      expression: >-
        request.userInfo.username == "{{ $scheduler }}"
        || !{{ $written }}.exists(key, object.metadata.?annotations[?key].hasValue())
        || authorizer.group("muster.dev").resource("placements").check("create").allowed()
{{- if .Values.agent.enabled }}
---
{{ include "muster.policy" (list . "slices") }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  variables:
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
    - name: sliced
      expression: >-
        variables.containers.filter(container,
          container.?resources.?limits.orValue({}).exists(name,
            name.matches("^nvidia[.]com/gpu-[0-9]+gb$")))
  validations:
    - message: a pod that asks for a GPU slice needs the schedulerName {{ join " or " .Values.schedulerNames }}
      expression: >-
        size(variables.sliced) == 0
        || object.spec.schedulerName in {{ toJson .Values.schedulerNames }}
    - message: a pod that asks for a GPU slice may not set nodeName; use a nodeSelector
      expression: size(variables.sliced) == 0 || object.spec.?nodeName.orValue("") == ""
    - message: >-
        a pod that asks for a GPU slice may not set NVIDIA_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES
        or CUDA_MPS_ variables, which would override its card or its cap
      expression: >-
        size(variables.sliced) == 0
        || variables.containers.all(container, container.?env.orValue([]).all(variable,
          !variable.name.matches("^((NVIDIA|CUDA)_VISIBLE_DEVICES$|CUDA_MPS_)")
          || variable.name == "NVIDIA_VISIBLE_DEVICES" && variable.?value.orValue("") == "void"))
    - message: >-
        a container with a GPU slice may not mount a volume at /dev/shm or /run/muster-mps,
        through which it reaches MPS
      expression: >-
        variables.sliced.all(container, container.?volumeMounts.orValue([]).all(mount,
          !mount.mountPath.matches("^/(dev/shm|run/muster-mps)/?$")))
    - message: >-
        a pod that asks for a GPU slice may not mount a volume in
        /var/run/nvidia-container-devices, which would override its card
      expression: >-
        size(variables.sliced) == 0
        || variables.containers.all(container, container.?volumeMounts.orValue([]).all(mount,
          !mount.mountPath.contains("nvidia-container-devices")))
{{- end }}
{{- end }}
