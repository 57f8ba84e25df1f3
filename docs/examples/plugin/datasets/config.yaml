plugins:
  datasets: {}
