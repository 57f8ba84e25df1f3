# Two nodes, and what NVIDIA's DRA driver would publish for them.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
---
apiVersion: v1
kind: Node
metadata: {name: large}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: large-gpu.nvidia.com}
spec:
  driver: gpu.nvidia.com
  nodeName: large
  pool: {name: large, generation: 1, resourceSliceCount: 1}
  devices:
    - name: gpu-0
      attributes:
        type: {string: gpu}
        productName: {string: NVIDIA H100 80GB HBM3}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:00"}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-1
      attributes:
        type: {string: gpu}
        productName: {string: NVIDIA H100 80GB HBM3}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:00"}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-2
      attributes:
        type: {string: gpu}
        productName: {string: NVIDIA H100 80GB HBM3}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:80"}
      capacity: {memory: {value: 80Gi}}
    - name: gpu-3
      attributes:
        type: {string: gpu}
        productName: {string: NVIDIA H100 80GB HBM3}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:80"}
      capacity: {memory: {value: 80Gi}}
---
apiVersion: v1
kind: Node
metadata: {name: small}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: small-gpu.nvidia.com}
spec:
  driver: gpu.nvidia.com
  nodeName: small
  pool: {name: small, generation: 1, resourceSliceCount: 1}
  devices:
    - name: gpu-0
      attributes:
        type: {string: gpu}
        productName: {string: NVIDIA L4}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:00"}
      capacity: {memory: {value: 24Gi}}
    - name: gpu-1
      attributes:
        type: {string: gpu}
        productName: {string: NVIDIA L4}
        resource.kubernetes.io/pcieRoot: {string: "pci0000:00"}
      capacity: {memory: {value: 24Gi}}
