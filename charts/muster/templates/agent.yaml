{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}
{{- $real := not $agent.pretendGpus }}
{{- /* `helm upgrade --reuse-values` leaves out newer values, and may keep an older image. */}}
{{- $strategy := and $real $agent.deviceListStrategy | default "envvar" }}
{{- $cdi := hasPrefix "cdi-" $strategy }}
{{- $class := $agent.runtimeClassName }}
{{- if and $real $agent.detectRuntimeClass (not $class) (not $agent.nriAnnotations) }}
{{- /* A pod keeps the runtime that it was created under. With a class, it waits for NVIDIA's. */}}
{{- $class = and (lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia") "nvidia" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "muster.agent.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "muster.agent.selectorLabels" . | nindent 6 }}
  # Replacing a pod ends its MPS daemons, and with them every slice that runs on its node.
  updateStrategy: {type: {{ $real | ternary "OnDelete" "RollingUpdate" }}}
  template:
    metadata:
      labels: {{- include "muster.agent.labels" . | nindent 8 }}
      {{- if and $real $agent.nriAnnotations }}
      annotations:
        nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
        nvidia.cdi.k8s.io/container.mps: management.nvidia.com/gpu=all
      {{- end }}
    spec:
      serviceAccountName: {{ include "muster.name" . }}-agent
      enableServiceLinks: false
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range list "muster.dev/gpu-slicing" "nos.nebuly.com/gpu-partitioning" }}
              - matchExpressions:
                  - {key: {{ . }}, operator: In, values: [mps]}
                  # The GPU Operator cannot unload a driver that the agent holds open.
                  - key: nvidia.com/gpu.deploy.operator-validator
                    operator: NotIn
                    values: [paused-for-driver-upgrade]
              {{- end }}
      # The kubelet's sockets are root's, and only root may run MPS for several users.
      securityContext: {runAsUser: 0, runAsGroup: 0}
      # MPS knows its clients by their process ids.
      hostPID: {{ $real }}
      {{- if and $real $agent.shmSize }}
      initContainers:
        - name: shm
          image: {{ include "muster.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [agent, "--mount-shm={{ $agent.shmSize }}"]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true}
          volumeMounts:
            - {name: mps, mountPath: /run/muster, mountPropagation: Bidirectional}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "muster.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            {{- with $agent.pretendGpus }}
            - --pretend-gpus={{ join "," . }}
            {{- end }}
            {{- if ne $strategy "envvar" }}
            - --device-list-strategy={{ $strategy }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: MUSTER_LOG_LEVEL, value: {{ .Values.logLevel }}}
            {{- if $real }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            # SELinux keeps an ordinary container from the kubelet's sockets.
            seLinuxOptions: {type: spc_t}
          {{- with $agent.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if $cdi }}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- else if eq $strategy "volume-mounts" }}
            # NVIDIA's runtime may be set to ignore the variable in a container without privileges.
            - {name: all-cards, mountPath: /var/run/nvidia-container-devices/all}
            {{- end }}
        {{- if $real }}
            - {name: mps, mountPath: /run/muster}
        # A container of its own, so that running slices outlive a restart of the one above.
        - name: mps
          image: {{ include "muster.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [agent, --mps-daemons]
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: MUSTER_LOG_LEVEL, value: {{ .Values.logLevel }}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: mps, mountPath: /run/muster}
            - {name: mps-shm, mountPath: /dev/shm}
        {{- end }}
      volumes:
        # The kubelet keeps this folder here, whatever its --root-dir.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ print $agent.kubeletDir "/pod-resources" | clean | quote }}, type: Directory}
        {{- if $real }}
        - name: mps
          hostPath: {path: /run/muster, type: DirectoryOrCreate}
        - name: mps-shm
          hostPath: {path: /run/muster/shm, type: DirectoryOrCreate}
        {{- end }}
        {{- if $cdi }}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        {{- else if eq $strategy "volume-mounts" }}
        - name: all-cards
          hostPath: {path: /dev/null}
        {{- end }}
      {{- with $class }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "nodeSelector" "priorityClassName" "tolerations" }}
      {{- with get $agent $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
