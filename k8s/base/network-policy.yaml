# Ingress is denied, except for the rules below and `kubectl port-forward`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-ingress
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector:
    matchLabels: { ugp/part: ray }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { ugp/part: ray }
    - from: # KubeRay's operator polls the dashboard for a job's status
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kuberay }
      ports:
        - { protocol: TCP, port: 8265 }
