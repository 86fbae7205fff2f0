apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ugp
resources: [namespace.yaml, volume.yaml, network-policy.yaml, tensorboard.yaml, ray-cluster.yaml]
images:
  - name: ugp
    newName: registry.example.com/ugp # the image that you pushed
    newTag: "1"
