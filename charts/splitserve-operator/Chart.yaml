apiVersion: v2
name: splitserve-operator
description: The Splitserve operator. Install splitserve-crds first.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
