# One worker, which gives its GPU back when nobody asks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: staging
resources: [../base]
patches:
  - patch: |
      apiVersion: splitserve.dev/v1alpha1
      kind: InferenceService
      metadata: {name: chat}
      spec:
        prefill: null
        idle: {after: 15m}
