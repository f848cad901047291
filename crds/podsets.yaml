# Generated from operator/splitserve_operator/resource by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podsets.splitserve.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: splitserve.dev
  scope: Namespaced
  names:
    kind: PodSet
    singular: podset
    plural: podsets
    categories:
    - splitserve
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Updated
      type: integer
      jsonPath: .status.updatedReplicas
    - name: Revision
      type: string
      jsonPath: .spec.revision
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: The workers of one role of an InferenceService.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            properties:
              replicas:
                description: The number of workers. `kubectl scale` and autoscalers may change it.
                maximum: 1000
                minimum: 0
                type: integer
              revision:
                description: The revision that the workers should run. The operator sets it.
                maxLength: 1024
                minLength: 1
                type: string
            required:
            - replicas
            - revision
            type: object
          status:
            properties:
              observedGeneration:
                description: The generation that this status describes.
                type: integer
                default: -1
              replicas:
                type: integer
                description: How many slots have a pod.
              readyReplicas:
                type: integer
                description: How many slots have a pod that serves.
              updatedReplicas:
                type: integer
                description: How many slots have a pod of the requested revision.
              selector:
                type: string
                description: The pods' label selector, for autoscalers.
              provenRevision:
                type: string
                description: The last revision that served in every slot.
              settledSince:
                type: string
                description: Since when no pod has been starting or leaving.
              lastIncarnation:
                type: integer
                description: The highest number that has ended a pod's name.
            type: object
            default: {}
