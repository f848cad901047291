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
            description: It has the service's rules as they were last applied, so they hold while that is paused or invalid.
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
              rollout:
                properties:
                  maxSurge:
                    description: How many workers of each role are replaced at a time.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  steps:
                    description: A canary's shares, before it gets all traffic.
                    items:
                      properties:
                        traffic:
                          description: The percentage of requests for the new revision.
                          maximum: 99
                          minimum: 1
                          type: integer
                        hold:
                          description: How long it keeps that share.
                          maxLength: 1024
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration like 90s, 10m or 1h30m
                            rule: self.matches('^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$')
                      required:
                      - traffic
                      - hold
                      type: object
                    maxItems: 16
                    type: array
                  maxErrorPercent:
                    description: By how many points a canary's failed and resumed requests may exceed the others'.
                    maximum: 100
                    minimum: 0
                    type: number
                  maxSlowdownPercent:
                    description: How much longer than the others a canary may take for a token.
                    maximum: 1000000
                    minimum: 0
                    type: integer
                  progressDeadline:
                    description: How long a new worker may take to get ready, before the service is Stalled.
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration like 90s, 10m or 1h30m
                      rule: self.matches('^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$')
                  drainTimeout:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'How long a worker with no peer may take to finish its streams. Default: 10m.'
                    x-kubernetes-validations:
                    - message: must be a duration like 90s, 10m or 1h30m
                      rule: self.matches('^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$')
                type: object
                description: Copied from the service.
              autoscaling:
                type: object
                description: Copied from the service.
                x-kubernetes-preserve-unknown-fields: true
              idle:
                properties:
                  after:
                    description: How long no request must have come.
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration like 90s, 10m or 1h30m
                      rule: self.matches('^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$')
                  wakeTimeout:
                    description: How long a router holds a request for a worker.
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration like 90s, 10m or 1h30m
                      rule: self.matches('^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$')
                required:
                - after
                type: object
                description: Copied from the service.
              requiresRdma:
                description: Copied from the service.
                type: boolean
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
                description: How many slots have a worker.
              readyReplicas:
                type: integer
                description: How many slots have a worker that serves.
              updatedReplicas:
                type: integer
                description: How many slots have a worker of the requested revision.
              selector:
                type: string
                description: For autoscalers. It selects one pod of each worker.
              provenRevision:
                type: string
                description: The last revision that served in every slot.
              settledSince:
                type: string
                description: Since when no pod has been starting or leaving.
              lastIncarnation:
                type: integer
                description: The highest number that a whole worker has had.
            type: object
            default: {}
