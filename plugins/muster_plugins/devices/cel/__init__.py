"""CEL as Kubernetes has it for devices. Importing any of this loads the CEL runtime."""
