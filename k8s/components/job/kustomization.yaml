# Moves the cluster's spec into a RayJob, which creates a cluster for each attempt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [ray-job.yaml]
replacements:
  - source: { kind: RayCluster, fieldPath: spec }
    targets:
      - select: { kind: RayJob }
        fieldPaths: [spec.rayClusterSpec]
patches:
  - target: { kind: RayCluster }
    patch: |
      - op: add
        path: /metadata/annotations
        value: { config.kubernetes.io/local-config: "true" }
