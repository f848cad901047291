"""The thin shell that runs the plan against a Kubernetes API server."""
