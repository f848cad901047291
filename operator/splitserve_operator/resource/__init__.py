"""The InferenceService resource: its fields, their checks, its CRD, and reading it from a file."""
