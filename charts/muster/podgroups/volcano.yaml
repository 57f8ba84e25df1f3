# The PodGroup of Volcano. It has no status subresource.
# Fields that are not listed are kept, so that newer clients lose nothing.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.volcano.sh
spec:
  group: scheduling.volcano.sh
  scope: Namespaced
  names:
    kind: PodGroup
    listKind: PodGroupList
    plural: podgroups
    singular: podgroup
    shortNames: [pg, podgroup-v1beta1]
  versions:
    - name: v1beta1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: MinMember, type: integer, jsonPath: .spec.minMember}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Queue, type: string, jsonPath: .spec.queue, priority: 1}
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
                  minimum: 0
                minTaskMember:
                  description: How many pods of each role must fit.
                  type: object
                  additionalProperties: {type: integer, format: int32}
                minResources:
                  description: What the group needs in all, in order to run.
                  type: object
                  additionalProperties: {x-kubernetes-int-or-string: true}
                queue: {type: string, default: default}
                priorityClassName: {type: string}
                networkTopology: {type: object, x-kubernetes-preserve-unknown-fields: true}
                subGroupPolicy:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                phase:
                  type: string
                  enum: [Pending, Inqueue, Running, Unknown, Completed]
                running: {type: integer, format: int32}
                succeeded: {type: integer, format: int32}
                failed: {type: integer, format: int32}
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
