apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../components/cpu, ../components/job]
patches:
  # A study uses every node that joins, but requests none, so the group has a fixed size.
  - target: { kind: RayJob }
    patch: |
      - { op: replace, path: /metadata/name, value: ugp-study }
      - { op: replace, path: /spec/entrypoint, value: launch/study.py --preset laptop --run-dir runs/study }
      - { op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/1/replicas, value: 2 }
      - { op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/1/minReplicas, value: 2 }
      - { op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/1/maxReplicas, value: 2 }
