# Keeps a namespace's services as Git has them. With the health check of argocd-cm.yaml, a sync ends Degraded when a
# rollout or a canary fails. Nothing needs ignoreDifferences: the operator writes only the status.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: chat, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/models.git
    targetRevision: main
    path: examples/kustomize/production
  destination: {server: "https://kubernetes.default.svc", namespace: production}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
