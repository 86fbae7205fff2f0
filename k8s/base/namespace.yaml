apiVersion: v1
kind: Namespace
metadata:
  name: ugp
  labels:
    pod-security.kubernetes.io/enforce: baseline
