# The Queue. The chart installs this file, and the Python package links to it for the demo.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.muster.dev
spec:
  group: muster.dev
  scope: Cluster
  names:
    kind: Queue
    listKind: QueueList
    plural: queues
    singular: queue
    shortNames: [mq]  # Volcano has queues too.
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: GPU-Guarantee, type: string, jsonPath: .spec.guarantee.nvidia\.com/gpu}
        - {name: GPU-Limit, type: string, jsonPath: .spec.limit.nvidia\.com/gpu}
        - {name: GPU-Used, type: string, jsonPath: .status.used.nvidia\.com/gpu}
        - {name: GPU-Borrowed, type: string, jsonPath: .status.borrowed.nvidia\.com/gpu}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
        - {name: Weight, type: number, jsonPath: .spec.weight, priority: 1}
        - {name: GPU-Hours-Left, type: number, jsonPath: .status.budget.left, priority: 1}
        - {name: Front, type: string, jsonPath: .spec.front.name, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Problem, type: string, jsonPath: .status.problem}
      schema:
        openAPIV3Schema:
          description: A team's share of the cluster.
          type: object
          x-kubernetes-validations:
            - rule: "!has(self.spec) || !has(self.spec.parent) || self.spec.parent != self.metadata.name"
              fieldPath: .spec.parent
              message: a queue cannot be its own parent
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - rule: >-
                    !has(self.guarantee) || !has(self.limit) || self.guarantee.all(name,
                    !(name in self.limit) || !(type(self.guarantee[name]) == int
                    ? quantity('0').add(int(self.guarantee[name])) : quantity(self.guarantee[name])
                    ).isGreaterThan(type(self.limit[name]) == int
                    ? quantity('0').add(int(self.limit[name])) : quantity(self.limit[name])))
                  fieldPath: .guarantee
                  message: a guarantee cannot be above the limit of the same resource
              properties:
                parent:
                  description: The queue whose limit and share cover this one. It need not exist yet.
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: self.matches('^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$')
                      message: must be the name of a queue, in lower case
                guarantee:
                  description: >-
                    What the queue can take back from those who borrow it. Slices count toward
                    nvidia.com/gpu by their share of a card. muster.dev/gpu-memory is in gb.
                    nvidia.com/gpu@H100 counts only the GPUs of that model.
                  type: object
                  # More would pass the API server's bound on the cost of the rules.
                  maxProperties: 15
                  x-kubernetes-validations: &resources
                    - rule: >-
                        self.all(name, name.matches('^(cpu|memory|pods|ephemeral-storage|hugepages-.+|.+/.+)$')
                        && !name.matches('^(requests|limits)[.]'))
                      message: each key must be a resource as a pod names it, such as cpu or nvidia.com/gpu
                  additionalProperties: &quantity
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                      - rule: "type(self) == int ? self >= 0 : isQuantity(self) && !self.startsWith('-')"
                        message: must be a quantity of zero or more, such as 8, 500m or 16Gi
                limit:
                  description: >-
                    The most that the queue and those below it may use. A resource that is not
                    listed has no limit.
                  type: object
                  maxProperties: 15
                  x-kubernetes-validations: *resources
                  additionalProperties: *quantity
                weight:
                  description: Its fair share, relative to its siblings. The default is 1.
                  type: number
                  minimum: 0
                  exclusiveMinimum: true
                reclaim:
                  description: >-
                    What it takes back from borrowers. The default is Guarantee. With FairShare it
                    also takes back its share, by weight, of what others borrow.
                  type: string
                  enum: [Guarantee, FairShare]
                movable:
                  description: >-
                    Whether the action consolidate may restart work within the guarantee of this
                    queue, or of one below it, on other nodes for another queue's sake.
                  type: boolean
                provisioning:
                  description: >-
                    Ask an autoscaler for all the nodes of a waiting gang at once, with a
                    ProvisioningRequest. Queues below this one inherit it.
                  type: object
                  required: [className]
                  properties:
                    className:
                      description: Such as best-effort-atomic-scale-up.autoscaling.x-k8s.io.
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    parameters:
                      description: Passed on to the class.
                      type: object
                      maxProperties: 100
                      additionalProperties: {type: string, maxLength: 255}
                budget:
                  description: >-
                    The GPU-hours that the queue and those below it may use in each period of the
                    calendar, in UTC. Once they are spent, new work only borrows.
                  type: object
                  required: [gpuHours, period]
                  properties:
                    gpuHours: {type: number, minimum: 0, maximum: 1000000000000}
                    period: {type: string, enum: [Day, Week, Month]}
                front:
                  description: >-
                    A waiting gang, suspended Job or owner, or lone pod that goes before all else in
                    this queue. It passes no limit and no other queue, and gains no right to evict.
                  type: object
                  required: [namespace, name]
                  properties:
                    namespace:
                      type: string
                      maxLength: 63
                      x-kubernetes-validations:
                        - rule: self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')
                          message: must be the name of a namespace
                    name:
                      type: string
                      maxLength: 253
                      x-kubernetes-validations:
                        - rule: self.matches('^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$')
                          message: must be a name alone, without its kind or namespace
                    createdBefore:
                      description: Work of that name that is created from this time on is not moved.
                      type: string
                      format: date-time
                repairTimeout:
                  description: >-
                    The muster.dev/repair-timeout of gangs that state none, or "never". Queues below
                    this one inherit it.
                  type: string
                  maxLength: 32
                  x-kubernetes-validations:
                    - rule: >-
                        self == 'never' || (self.matches('^([0-9]{1,6}([.][0-9]+)?(ms|s|m|h))+$')
                        && duration(self) > duration('0s'))
                      message: must be a duration above zero, such as 90s or 1h30m, or "never"
                namespaces:
                  description: >-
                    The namespaces that may use it, and whose pods go to it if they name no queue.
                    With none, or with "*" among them, any namespace may use it.
                  type: array
                  maxItems: 4096
                  x-kubernetes-list-type: set
                  items:
                    type: string
                    maxLength: 63
                    x-kubernetes-validations:
                      - rule: self.matches('^([*]|[a-z0-9]([-a-z0-9]*[a-z0-9])?)$')
                        message: must be the name of a namespace, or "*"
            status:
              description: Written by the scheduler. Each figure includes the queues below.
              type: object
              properties:
                used:
                  description: What its bound pods take, and the room that is held for others.
                  type: object
                  additionalProperties: {type: string}
                borrowed:
                  description: The part of that use above its guarantee, which others can reclaim.
                  type: object
                  additionalProperties: {type: string}
                waiting:
                  description: How many gangs and suspended Jobs wait. A plain pod is a gang of one.
                  type: integer
                problem:
                  description: Why no new pod can start in it.
                  type: string
                budget:
                  description: The GPU-hours that are spent and left in this period.
                  type: object
                  properties:
                    spent: {type: number}
                    left: {type: number}
                    periodStart: {type: string, format: date-time}
                    periodEnd: {type: string, format: date-time}
                    spentAt:
                      description: Work that has been bound since then only borrows.
                      type: string
                      format: date-time
                warnings:
                  description: Likely mistakes, such as a misspelt resource. The queue works on.
                  type: array
                  items: {type: string}
