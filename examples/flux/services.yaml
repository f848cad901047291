# Flux reads the conditions of an InferenceService as they are, so `wait` ends when a rollout has finished or stalled.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: models, namespace: flux-system}
spec:
  url: https://git.example.com/platform/models.git
  ref: {branch: main}
  interval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: chat, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: models}
  path: ./examples/kustomize/production
  interval: 10m
  prune: true
  wait: true
  timeout: 1h # longer than the canary's steps and the loading of the model together
