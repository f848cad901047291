# The sections of an InferenceService's spec, exactly as docs/resource.md describes them.
model:
  # Required: hf://OWNER/NAME, s3://BUCKET/PATH, pvc://CLAIM/PATH or file:///PATH.
  uri: ""
runtime: {}
# Set this to null to have the decode workers serve alone.
prefill: {}
decode: {}
router: {}
rollout: {}
scheduling: {}
network: {}
paused: false
# idle and monitoring may be given too.
