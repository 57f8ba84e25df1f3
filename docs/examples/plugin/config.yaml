actions: approval
tiers:
  - plugins:
      - name: priority
      - name: packing
      - name: rackpower
        arguments:
          rackWatts: 4000
          gpuWatts: 500
configurations:
  - name: approval
    arguments:
      aboveGpus: 8
