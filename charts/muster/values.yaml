# No image is published. Build the Containerfile, push it, and name it here.
image:
  repository: muster
  tag: ""  # The chart's appVersion, if empty.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Muster schedules the pods whose spec.schedulerName is one of these.
schedulerNames: [muster]

# The scheduler's configuration: actions, plugins, tiers, configurations, coordinator,
# repairTimeout and maintenance. Omitted keys keep their defaults. The default actions are
# "allocate, reclaim, preempt, reserve".
# A change takes effect in the running pods, once the kubelet has updated their file.
config: {}

# Starts the pods of JobSets, TrainJobs, LeaderWorkerSets, and Kubeflow, Ray and Spark jobs as gangs,
# with no annotations. Muster may then read those objects, and patch them to resume them.
gangsFromOwners: false

# Lets Muster create ProvisioningRequests and PodTemplates, for the Queues that set `provisioning`.
provisioningRequests: false

# Which definitions to create. Helm never deletes one.
crds:
  queues: true  # Muster's own, queues.muster.dev, which is upgraded with the chart.
  # The PodGroups of other projects. One that exists is never changed.
  godel: true  # scheduling.godel.kubewharf.io
  schedulerPlugins: true  # scheduling.x-k8s.io
  koordinator: false  # scheduling.sigs.k8s.io
  volcano: false  # scheduling.volcano.sh

# Where traces go. With no endpoint, none leaves the process.
otlp:
  endpoint: ""
  protocol: http/protobuf  # Or grpc.

monitoring:
  # These two need the Prometheus Operator's definitions.
  serviceMonitor: false
  alerts: false
  dashboard: false  # A ConfigMap that Grafana's sidecar picks up.
  labels: {}  # For all three, such as the ones that your Prometheus selects by.
  interval: 30s
  selector: ""  # How the alerts find Muster's series, if you scrape it some other way.

logLevel: info

# Gives Muster's requests the priority that the API server gives kube-scheduler's.
flowSchema: true

# One replica leads. The others keep their watches warm, ready to take over.
replicas: 2

resources:
  requests:
    cpu: 500m
    memory: 512Mi

# The node daemon that delivers GPU slices. It runs only on nodes that carry the label
# muster.dev/gpu-slicing=mps, or nos's.
agent:
  enabled: true
  # How a container is given its card: envvar, volume-mounts, cdi-cri or cdi-annotations.
  # The GPU Operator needs cdi-cri from v25.10 on.
  deviceListStrategy: envvar
  # These three say how the agent's own pod gets the driver.
  runtimeClassName: ""  # "nvidia", where that is not the nodes' default runtime.
  detectRuntimeClass: true  # With no name above, use "nvidia" if Helm finds that class.
  nriAnnotations: false  # For the GPU Operator's cdi.nriPluginEnabled, which has no class.
  # From v26.7, the GPU Operator's driver upgrades wait for the agent to leave a node if this has
  # nvidia.com/gpu.deploy.client: "true". The agent leaves at once any node that does not match.
  nodeSelector: {}
  # The /dev/shm that a node's slices share: a part of its memory, or a size in Mi or Gi.
  # With "", it is a plain folder of the host's /run.
  shmSize: 50%
  kubeletDir: /var/lib/kubelet  # The kubelet's --root-dir.
  pretendGpus: []  # For nodes with no GPU: sizes in gb, such as [80, 80].
  priorityClassName: system-node-critical
  tolerations:
    - operator: Exists
  resources:
    requests:
      cpu: 50m
      memory: 128Mi

# A ResourceQuota for Muster's pods of a system-* priority class. GKE refuses them without one.
criticalPodQuota: true

# Guard Muster's annotations, slice pods and node writes. They need Kubernetes 1.30.
admissionPolicies: true

env: []  # For example, further OTEL_* variables.
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
