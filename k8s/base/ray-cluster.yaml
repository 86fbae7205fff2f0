apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ugp
spec:
  rayVersion: "2.61.0"
  authOptions: { mode: token }
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    env:
      - { name: PYTHONPATH, value: /app/autoscaler } # see k8s/autoscaler/sitecustomize.py
    securityContext: &restricted
      allowPrivilegeEscalation: false
      capabilities: { drop: [ALL] }
    resources:
      limits: { cpu: 500m, memory: 512Mi }
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: { num-cpus: "0" } # drivers run here, and actors never do
    template:
      metadata:
        labels: { ugp/part: ray, ugp/mounts: runs, ugp/head: "true" }
      spec:
        securityContext: &unprivileged
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: { type: RuntimeDefault }
        # Evict the head from a dead node before KubeRay's status check fails the job for good.
        tolerations:
          - { key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60 }
          - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60 }
        # The first head can use any node. A later one must join TensorBoard, which holds the volume.
        affinity:
          podAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: { ugp/mounts: runs }
        containers:
          - name: ray
            image: ugp
            securityContext: *restricted
            resources:
              limits: { cpu: "2", memory: 8Gi }
            volumeMounts:
              - { name: runs, mountPath: /app/runs }
        volumes:
          - name: runs
            persistentVolumeClaim: { claimName: runs }
  workerGroupSpecs:
    - groupName: learner
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      labels: { ugp/role: learner }
      rayStartParams: {}
      template:
        metadata:
          labels: { ugp/part: ray }
        spec:
          automountServiceAccountToken: false
          securityContext: *unprivileged
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists }
          containers:
            - name: ray
              image: ugp
              securityContext: *restricted
              resources:
                limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: "1" }
    - groupName: actors
      replicas: 0
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        metadata:
          labels: { ugp/part: ray }
        spec:
          automountServiceAccountToken: false
          securityContext: *unprivileged
          terminationGracePeriodSeconds: 5 # an actor has no state to save
          tolerations:
            - { key: cloud.google.com/gke-spot, operator: Exists }
            - { key: kubernetes.azure.com/scalesetpriority, operator: Exists }
            - { key: spot, operator: Exists }
          containers:
            - name: ray
              image: ugp
              securityContext: *restricted
              resources:
                limits: { cpu: "15", memory: 14Gi } # allocatable on a node with 16 cores
