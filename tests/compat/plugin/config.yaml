actions: direct, reclaim, wrappedpreempt, reserve
tiers:
  - plugins:
      - name: order
      - name: priority
      - name: fairshare
      - name: victims
  - plugins:
      - name: wrappedpacking
        enablePredicate: true
        enableNodeOrder: true
      - name: placement
        arguments: {rackGpus: 2}
      - name: binding
configurations:
  - name: direct
    arguments: {mostPods: 2}
coordinator:
  schedulePeriod: 30s
  tenantPlugin: admission
  preFilterPlugins: [quota, admission]
  filterPlugins: [quota, resourcequota, admission]
  scorePlugins: [priority, admission]
  preDequeuePlugins: [resourcequota, admission]
  usageHalfLife: 6h
