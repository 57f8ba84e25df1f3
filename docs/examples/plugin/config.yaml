actions: approval
plugins:
  rackpower:
    arguments:
      rackWatts: 4000
      gpuWatts: 500
configurations:
  - name: approval
    arguments:
      aboveGpus: 8
