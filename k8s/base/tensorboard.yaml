apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorboard
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { ugp/part: tensorboard }
  template:
    metadata:
      labels: { ugp/part: tensorboard, ugp/mounts: runs }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60 }
        - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60 }
      # It stays pending until the head has a node, so it never determines that node.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { ugp/head: "true" }
      containers:
        - name: tensorboard
          image: ugp
          # It has no authentication, so it listens on loopback, which port-forward reaches.
          command: [tensorboard, --logdir=runs, --host=127.0.0.1, --port=6006]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 100m, memory: 1Gi }
            limits: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: runs, mountPath: /app/runs, readOnly: true }
      volumes:
        - name: runs
          persistentVolumeClaim: { claimName: runs }
