# The PodGroup of Gödel.
# Fields that are not listed are kept, so that newer clients lose nothing.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.godel.kubewharf.io
spec:
  group: scheduling.godel.kubewharf.io
  scope: Namespaced
  names:
    kind: PodGroup
    listKind: PodGroupList
    plural: podgroups
    singular: podgroup
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: MinMember, type: integer, jsonPath: .spec.minMember}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A group of pods that start together or not at all.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                minMember:
                  description: How many pods must fit before any is bound.
                  type: integer
                  format: int32
                scheduleTimeoutSeconds:
                  description: How long after its creation the group times out for good.
                  type: integer
                  format: int32
                priorityClassName: {type: string}
                application: {type: string}
                affinity: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                phase: {type: string}
                occupiedBy: {type: string}
                scheduleStartTime: {type: string, format: date-time, nullable: true}
                pending: {type: integer, format: int32}
                running: {type: integer, format: int32}
                succeeded: {type: integer, format: int32}
                failed: {type: integer, format: int32}
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
