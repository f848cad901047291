"""Pure builders of the Kubernetes objects that make up a service."""
