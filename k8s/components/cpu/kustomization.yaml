# A learner without a GPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: { kind: RayCluster }
    patch: |
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits
        value: { cpu: "15", memory: 16Gi }
      - op: remove
        path: /spec/workerGroupSpecs/0/template/spec/tolerations
