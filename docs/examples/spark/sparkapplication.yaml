# For a Spark operator with batch schedulers enabled. Muster must answer to the name volcano, and
# Volcano's PodGroup definition must be installed.
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: pi
spec:
  type: Python
  mode: cluster
  image: spark:3.5.3
  sparkVersion: 3.5.3
  mainApplicationFile: local:///opt/spark/examples/src/main/python/pi.py
  batchScheduler: volcano
  restartPolicy: # An evicted driver fails the run, so submit it again.
    type: OnFailure
    onFailureRetries: 3
    onFailureRetryInterval: 10
    onSubmissionFailureRetries: 3
    onSubmissionFailureRetryInterval: 10
  driver:
    cores: 1
    memory: 512m
    serviceAccount: spark-operator-spark
  executor:
    instances: 2
    cores: 1
    memory: 512m
