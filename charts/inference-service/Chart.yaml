apiVersion: v2
name: inference-service
description: One InferenceService, named after the release.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
