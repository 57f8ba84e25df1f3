# The PodGroup of Koordinator and early scheduler-plugins. It has no status subresource.
# Fields that are not listed are kept, so that newer clients lose nothing.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podgroups.scheduling.sigs.k8s.io
  annotations:
    # The API server demands this of every group under k8s.io.
    api-approved.kubernetes.io: unapproved, a compatible copy of a retired API
spec:
  group: scheduling.sigs.k8s.io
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
                minResources:
                  description: What the group needs in all, in order to run.
                  type: object
                  additionalProperties: {x-kubernetes-int-or-string: true}
                scheduleTimeoutSeconds:
                  description: How long places are held for a group that is not yet whole.
                  type: integer
                  format: int32
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                phase: {type: string}
                occupiedBy: {type: string}
                scheduleStartTime: {type: string, format: date-time, nullable: true}
                scheduled: {type: integer, format: int32}
                running: {type: integer, format: int32}
                succeeded: {type: integer, format: int32}
                failed: {type: integer, format: int32}
