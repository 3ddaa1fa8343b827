"""The runtimes: what all must do, and what is particular to Docker and to Kubernetes."""
