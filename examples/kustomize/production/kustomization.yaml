# Two routers, autoscaled workers, and a canary for each edit.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: production
resources: [../base]
patches:
  - patch: |
      apiVersion: splitserve.dev/v1alpha1
      kind: InferenceService
      metadata: {name: chat}
      spec:
        prefill: {autoscaling: {min: 1, max: 4}}
        decode: {autoscaling: {min: 2, max: 8}}
        router: {replicas: 2}
        rollout:
          steps: [{traffic: 10, hold: 10m}, {traffic: 50, hold: 10m}]
