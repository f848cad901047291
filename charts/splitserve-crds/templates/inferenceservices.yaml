# Generated from operator/splitserve_operator/resource by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.splitserve.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: splitserve.dev
  scope: Namespaced
  names:
    kind: InferenceService
    shortNames:
    - ssvc
    singular: inferenceservice
    plural: inferenceservices
    categories:
    - splitserve
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Prefill
      type: string
      jsonPath: .status.prefill.summary
    - name: Decode
      type: string
      jsonPath: .status.decode.summary
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Model
      type: string
      jsonPath: .spec.model.uri
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A language model, served by prefill and decode workers.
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
              model:
                properties:
                  uri:
                    description: 'Where the weights are: hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - message: must be hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH, with no .. in
                        it
                      rule: self.matches('^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[-A-Za-z0-9_.]+(/[-A-Za-z0-9_./]+[.]gguf)?)?|(pvc|s3)://[a-z0-9][-a-z0-9.]*(/.*)?|file:///.+)$')
                        && !(self + '/').contains('/../')
                  revision:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: The hub branch, tag or commit.
                  name:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The model''s name in the API. Default: the hub repository, or else the service''s name.'
                  secretRef:
                    properties:
                      name:
                        description: The name of a Secret in the service's namespace.
                        maxLength: 1024
                        minLength: 1
                        type: string
                    required: &id001
                    - name
                    type: object
                    description: A Secret whose entries become the workers' environment, such as HF_TOKEN. Its ca.crt is trusted.
                  cache:
                    properties:
                      claimName:
                        description: A claim that all workers can write to.
                        maxLength: 1024
                        minLength: 1
                        type: string
                    required:
                    - claimName
                    type: object
                    description: Keeps downloads and compiled kernels between pods.
                  adapters:
                    items:
                      properties:
                        uri:
                          description: 'Where the weights are: hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH.'
                          maxLength: 1024
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH, with no
                              .. in it
                            rule: self.matches('^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[-A-Za-z0-9_.]+(/[-A-Za-z0-9_./]+[.]gguf)?)?|(pvc|s3)://[a-z0-9][-a-z0-9.]*(/.*)?|file:///.+)$')
                              && !(self + '/').contains('/../')
                        revision:
                          maxLength: 1024
                          minLength: 1
                          type: string
                          description: The hub branch, tag or commit.
                        name:
                          description: What requests call it.
                          maxLength: 128
                          pattern: ^[A-Za-z0-9_][-A-Za-z0-9_./]*$
                          type: string
                        pinned:
                          description: Never evict it from the device.
                          type: boolean
                      required:
                      - uri
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: revision applies only to an hf:// URI
                        rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                    maxItems: 100
                    type: array
                    description: LoRA adapters. Once the field is there, even as an empty list, edits of it replace no pod.
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  draft:
                    properties:
                      uri:
                        description: 'Where the weights are: hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH.'
                        maxLength: 1024
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must be hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH, with no ..
                            in it
                          rule: self.matches('^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[-A-Za-z0-9_.]+(/[-A-Za-z0-9_./]+[.]gguf)?)?|(pvc|s3)://[a-z0-9][-a-z0-9.]*(/.*)?|file:///.+)$')
                            && !(self + '/').contains('/../')
                      revision:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The hub branch, tag or commit.
                    required:
                    - uri
                    type: object
                    x-kubernetes-validations:
                    - message: revision applies only to an hf:// URI
                      rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                    description: A draft model, which turns speculative decoding on.
                required:
                - uri
                type: object
                x-kubernetes-validations:
                - message: revision applies only to an hf:// URI
                  rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                description: The model to serve.
              runtime:
                properties:
                  image:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The image of workers and routers. Default: the operator chart''s.'
                  imagePullSecrets:
                    description: Secrets with which to pull that image.
                    items:
                      properties:
                        name:
                          description: The name of a Secret in the service's namespace.
                          maxLength: 1024
                          minLength: 1
                          type: string
                      required: *id001
                      type: object
                    type: array
                  accelerator:
                    enum:
                    - gpu
                    - cpu
                    type: string
                    description: 'What workers run on. Default: the operator chart''s.'
                  options:
                    description: Flags of `splitserve serve`, without their dashes, for both roles.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: What all pods of the service share.
              prefill:
                properties:
                  replicas:
                    maximum: 1000
                    minimum: 0
                    type: integer
                    description: Copied to the role's PodSet whenever it changes. Without it, a new PodSet starts at 1.
                  parallelism:
                    properties:
                      tensor:
                        description: The ranks that divide each layer.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      pipeline:
                        description: The stages that the layers are dealt to.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      data:
                        description: The engines in a worker, each with its own requests and DP rank.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      attention:
                        description: With `data`, the engines are made out of the `tensor` ranks, and add none.
                        enum: &id002
                        - tensor
                        - data
                        type: string
                      experts:
                        description: Whether each of the `tensor` ranks has a slice of all experts, or some whole.
                        enum: &id003
                        - sliced
                        - whole
                        type: string
                    type: object
                    description: How a worker spreads over several GPUs.
                  gpusPerPod:
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: 'The ranks in each pod, also on CPUs. Default: all. Fewer make a worker a group of pods.'
                  options:
                    description: Flags for this role alone. They win over runtime.options.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  pod:
                    properties:
                      resources:
                        properties:
                          requests:
                            description: As in a container.
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                          limits:
                            description: As in a container.
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                        type: object
                        description: The container's resources.
                      nodeSelector:
                        description: As in a pod.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      affinity:
                        description: As in a pod.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      env:
                        description: Variables to add, or to replace by name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: Volumes to add, or to replace by name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: Mounts to add, or to replace by path.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      labels:
                        description: Labels to add.
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations: &id004
                        - message: keys under splitserve.dev/ belong to the operator
                          rule: self.all(key, !key.startsWith('splitserve.dev/'))
                        additionalProperties:
                          type: string
                      annotations:
                        description: Annotations to add.
                        type: object
                        additionalProperties:
                          type: string
                      serviceAccountName:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The operator's chart must allow it.
                      hostNetwork:
                        description: For workers. The operator's chart must allow it.
                        type: boolean
                      patch:
                        description: Further fields of the pod's spec, merged last.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Changes to this role's pods.
                  autoscaling:
                    properties:
                      min:
                        description: The fewest workers.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      max:
                        maximum: 1000
                        minimum: 1
                        type: integer
                        description: The most workers.
                      scaleInAfter:
                        description: How long fewer workers must have been enough, before some are removed.
                        maxLength: 1024
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration like 90s, 10m or 1h30m
                          rule: self.matches('^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$')
                      external:
                        description: An HPA or KEDA drives the PodSet.
                        type: boolean
                      queuedTokens:
                        description: The prompt tokens that should wait at each engine, on average.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: 'give either max, which must be at least min, or external: true and nothing else'
                      rule: 'has(self.external) && self.external ? !(has(self.min) || has(self.max) || has(self.scaleInAfter)
                        || has(self.queuedTokens)) : has(self.max) && (!has(self.min) || self.min <= self.max)'
                    description: Follow the tokens that wait.
                type: object
                x-kubernetes-validations:
                - message: replicas and autoscaling exclude each other, or Git and the autoscaler would undo each other's
                    work
                  rule: '!(has(self.replicas) && has(self.autoscaling))'
                description: Workers that read prompts. Without them, decode serves alone.
              decode:
                properties:
                  replicas:
                    maximum: 1000
                    minimum: 0
                    type: integer
                    description: Copied to the role's PodSet whenever it changes. Without it, a new PodSet starts at 1.
                  parallelism:
                    properties:
                      tensor:
                        description: The ranks that divide each layer.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      pipeline:
                        description: The stages that the layers are dealt to.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      data:
                        description: The engines in a worker, each with its own requests and DP rank.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      attention:
                        description: With `data`, the engines are made out of the `tensor` ranks, and add none.
                        enum: *id002
                        type: string
                      experts:
                        description: Whether each of the `tensor` ranks has a slice of all experts, or some whole.
                        enum: *id003
                        type: string
                    type: object
                    description: How a worker spreads over several GPUs.
                  gpusPerPod:
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: 'The ranks in each pod, also on CPUs. Default: all. Fewer make a worker a group of pods.'
                  options:
                    description: Flags for this role alone. They win over runtime.options.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  pod:
                    properties:
                      resources:
                        properties:
                          requests:
                            description: As in a container.
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                          limits:
                            description: As in a container.
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                        type: object
                        description: The container's resources.
                      nodeSelector:
                        description: As in a pod.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      affinity:
                        description: As in a pod.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      env:
                        description: Variables to add, or to replace by name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: Volumes to add, or to replace by name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: Mounts to add, or to replace by path.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      labels:
                        description: Labels to add.
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations: *id004
                        additionalProperties:
                          type: string
                      annotations:
                        description: Annotations to add.
                        type: object
                        additionalProperties:
                          type: string
                      serviceAccountName:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The operator's chart must allow it.
                      hostNetwork:
                        description: For workers. The operator's chart must allow it.
                        type: boolean
                      patch:
                        description: Further fields of the pod's spec, merged last.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Changes to this role's pods.
                  autoscaling:
                    properties:
                      min:
                        description: The fewest workers.
                        maximum: 1000
                        minimum: 1
                        type: integer
                      max:
                        maximum: 1000
                        minimum: 1
                        type: integer
                        description: The most workers.
                      scaleInAfter:
                        description: How long fewer workers must have been enough, before some are removed.
                        maxLength: 1024
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration like 90s, 10m or 1h30m
                          rule: self.matches('^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$')
                      external:
                        description: An HPA or KEDA drives the PodSet.
                        type: boolean
                      kvUsage:
                        description: The share of each engine's KV pool that requests should need, on average.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                    type: object
                    x-kubernetes-validations:
                    - message: 'give either max, which must be at least min, or external: true and nothing else'
                      rule: 'has(self.external) && self.external ? !(has(self.min) || has(self.max) || has(self.scaleInAfter)
                        || has(self.kvUsage)) : has(self.max) && (!has(self.min) || self.min <= self.max)'
                    description: Follow the use of the KV pools.
                type: object
                x-kubernetes-validations:
                - message: replicas and autoscaling exclude each other, or Git and the autoscaler would undo each other's
                    work
                  rule: '!(has(self.replicas) && has(self.autoscaling))'
                description: Workers that generate answers.
              router:
                properties:
                  replicas:
                    description: The number of routers.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  policy:
                    description: Which worker gets a request.
                    enum:
                    - cache-aware
                    - least-load
                    - round-robin
                    type: string
                  minRemotePrefillTokens:
                    description: A decode worker that lacks fewer of a prompt's tokens than this computes them by itself.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  apiKeySecretRef:
                    properties:
                      name:
                        description: The name of a Secret in the service's namespace.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      key:
                        description: The entry of the Secret that holds the key.
                        maxLength: 1024
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                    description: The bearer key that clients must send.
                  tlsSecretRef:
                    properties:
                      name:
                        description: The name of a Secret in the service's namespace.
                        maxLength: 1024
                        minLength: 1
                        type: string
                    required: *id001
                    type: object
                    description: A Secret with tls.crt and tls.key.
                  pod:
                    properties:
                      resources:
                        properties:
                          requests:
                            description: As in a container.
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                          limits:
                            description: As in a container.
                            type: object
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                        type: object
                        description: The container's resources.
                      nodeSelector:
                        description: As in a pod.
                        type: object
                        additionalProperties:
                          type: string
                      tolerations:
                        description: As in a pod.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      affinity:
                        description: As in a pod.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      env:
                        description: Variables to add, or to replace by name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        description: Volumes to add, or to replace by name.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumeMounts:
                        description: Mounts to add, or to replace by path.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      labels:
                        description: Labels to add.
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations: *id004
                        additionalProperties:
                          type: string
                      annotations:
                        description: Annotations to add.
                        type: object
                        additionalProperties:
                          type: string
                      serviceAccountName:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The operator's chart must allow it.
                      hostNetwork:
                        description: For workers. The operator's chart must allow it.
                        type: boolean
                      patch:
                        description: Further fields of the pod's spec, merged last.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Changes to the routers' pods.
                type: object
                description: The pods that clients talk to.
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
                description: How workers are replaced.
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
                description: Stop all workers while no request comes.
              scheduling:
                properties:
                  queue:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: The Kueue LocalQueue that admits the workers.
                  groupTopologyKey:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A label of nodes, such as a rack's. The pods of a group run where it has one value.
                type: object
                description: How workers get their nodes.
              network:
                properties:
                  isolate:
                    description: Let only the service's own pods reach the workers.
                    type: boolean
                  gatewayRef:
                    properties:
                      name:
                        description: The Gateway's name.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      namespace:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: 'Default: the service''s.'
                      sectionName:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: 'One of its listeners. Default: all.'
                      hostnames:
                        description: 'The hosts that lead to this service. Default: all.'
                        items:
                          maxLength: 1024
                          minLength: 1
                          type: string
                        type: array
                    required:
                    - name
                    type: object
                    description: Make an HTTPRoute from this Gateway.
                  rdma:
                    properties:
                      resource:
                        description: The device plugin's resource, such as rdma/ib. Each worker asks for one.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      attachment:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: A NetworkAttachmentDefinition to join.
                      required:
                        description: Stall a revision whose KV moves by TCP.
                        type: boolean
                    required:
                    - resource
                    type: object
                    description: Give the workers an RDMA device.
                type: object
                description: How the pods are reached, and by whom.
              monitoring:
                properties:
                  podMonitor:
                    description: Make PodMonitors for the Prometheus Operator.
                    type: boolean
                  labels:
                    description: Those by which your Prometheus selects PodMonitors.
                    type: object
                    additionalProperties:
                      type: string
                required:
                - podMonitor
                type: object
                description: How metrics are collected.
              paused:
                description: Apply no edit, and let a rollout stand still.
                type: boolean
            required:
            - model
            - decode
            type: object
          status:
            properties:
              observedGeneration:
                description: The generation that this status describes.
                type: integer
                default: -1
              conditions:
                items:
                  properties:
                    type:
                      description: Available, Ready, Reconciling or Stalled.
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              url:
                type: string
                description: Where clients in the cluster reach the service.
              prefill:
                properties:
                  replicas:
                    description: How many there should be. A group of pods counts as one.
                    type: integer
                  readyReplicas:
                    description: How many serve, of any revision.
                    type: integer
                  updatedReplicas:
                    description: How many are of the requested revision.
                    type: integer
                  summary:
                    description: Ready and wanted ones, as in 1/2.
                    type: string
                required: &id005
                - replicas
                - readyReplicas
                - updatedReplicas
                - summary
                type: object
              decode:
                properties:
                  replicas:
                    description: How many there should be. A group of pods counts as one.
                    type: integer
                  readyReplicas:
                    description: How many serve, of any revision.
                    type: integer
                  updatedReplicas:
                    description: How many are of the requested revision.
                    type: integer
                  summary:
                    description: Ready and wanted ones, as in 1/2.
                    type: string
                required: *id005
                type: object
              router:
                properties:
                  replicas:
                    description: How many there should be. A group of pods counts as one.
                    type: integer
                  readyReplicas:
                    description: How many serve, of any revision.
                    type: integer
                  updatedReplicas:
                    description: How many are of the requested revision.
                    type: integer
                  summary:
                    description: Ready and wanted ones, as in 1/2.
                    type: string
                required: *id005
                type: object
              revisions:
                description: Those that are requested or still have pods.
                items:
                  properties:
                    role:
                      type: string
                    revision:
                      type: string
                    phase:
                      description: Untested until KV has moved through it, then Canary if there are steps. Retiring is a canary
                        that a later edit has overtaken.
                      enum:
                      - Untested
                      - Canary
                      - Accepted
                      - Retiring
                      type: string
                    readyReplicas:
                      type: integer
                    trafficPercent:
                      description: Its share of the role's new requests.
                      type: integer
                    commit:
                      type: string
                      description: Of the model on the hub.
                    draftCommit:
                      type: string
                      description: Of the draft on the hub.
                  required:
                  - role
                  - revision
                  - phase
                  - readyReplicas
                  - trafficPercent
                  type: object
                type: array
              canary:
                properties:
                  revisions:
                    description: The requested ones when it began.
                    items:
                      type: string
                    type: array
                  rules:
                    description: A hash of the rules by which it is judged.
                    type: string
                  step:
                    description: The index of the step in spec.rollout.steps.
                    type: integer
                  since:
                    type: string
                    description: Since when it has had the step's whole share.
                  failure:
                    type: string
                    description: Why it has lost its traffic.
                required:
                - revisions
                - rules
                - step
                type: object
              transports:
                description: How KV moves from prefill to decode.
                items:
                  properties:
                    name:
                      description: cuda_ipc, nixl, mooncake or tcp.
                      type: string
                    reason:
                      description: Why no better one is in use.
                      type: string
                  required:
                  - name
                  - reason
                  type: object
                type: array
              idle:
                description: The workers are stopped until a request comes.
                type: boolean
            type: object
            default: {}
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,34}[a-z0-9])?$')
          message: metadata.name must be at most 36 lower-case letters, digits and dashes, start with a letter and not end
            with a dash
