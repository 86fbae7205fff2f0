apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../components/cpu, ../components/job]
patches:
  # A learner on a CPU keeps up with about one actor for each of its threads.
  - target: { kind: RayJob }
    patch: |
      - { op: replace, path: /spec/entrypoint, value: launch/hybrid.py --actors 8 --steps 50M --run-dir runs/hybrid }
