apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ugp
  namespace: ugp
spec:
  # Every attempt uses the same run directory, so it resumes the previous one.
  entrypoint: launch/hybrid.py --device cuda --actors 32 --steps 50M --run-dir runs/hybrid
  submissionMode: SidecarMode # the mode in which a lost head is retried
  backoffLimit: 20
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec: {}
