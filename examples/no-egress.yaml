# A cluster with no way out: the image comes from a private registry, and the weights from an S3 server with a private CA.
# It needs a ReadWriteMany claim `weights`, the pull secret `registry`, the TLS Secret `inside-tls`, and this one:
#   kubectl create secret generic models --from-file=ca.crt --from-literal=AWS_ENDPOINT_URL=https://s3.example.com \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: splitserve.dev/v1alpha1
kind: InferenceService
metadata: {name: inside}
spec:
  model:
    uri: s3://models/Qwen3-8B/2025-07-26
    name: qwen
    secretRef: {name: models}
    cache: {claimName: weights}
  runtime:
    image: registry.example.com/splitserve:0.1.0
    imagePullSecrets: [{name: registry}]
  prefill: {replicas: 1}
  decode: {replicas: 2}
  router:
    tlsSecretRef: {name: inside-tls}
