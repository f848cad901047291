"""`splitserve train-draft`: trains an EAGLE-3 head for a model."""
