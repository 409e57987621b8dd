"""What runs on Kubernetes only: the controller of a StatefulSet of replicas, and what a replica tells it."""
