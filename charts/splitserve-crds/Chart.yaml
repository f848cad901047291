apiVersion: v2
name: splitserve-crds
description: Splitserve's CRDs. They are templates, because Helm never upgrades a chart's crds/ folder.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
