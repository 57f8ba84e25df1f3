"""The kinds of job whose pods form gangs under `--gangs-from-owners`."""

from muster.framework import Framework, Plugin
from muster_plugins.owners import jobset, kubeflow, leader_worker_set, mpi, ray, spark


class Owners(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        for module in (jobset, leader_worker_set, kubeflow, mpi, ray, spark):
            for kind in module.KINDS:
                framework.add_owner_kind(kind)
