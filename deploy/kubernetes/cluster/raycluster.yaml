apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ckpt-service
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
    secretName: ckpt-service-ray-token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    # Longer than Staging(linger_s=300), so that a dead job's snapshots are not scaled away.
    idleTimeoutSeconds: 360
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # the driver and the coordinator run here, and no worker
      object-store-memory: "1073741824"
    template:
      spec:
        containers:
          - name: ray
            image: ckpt-service
            resources:
              requests: { cpu: "2", memory: 8Gi }
              limits: { cpu: "2", memory: 8Gi }
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        # Replicas of snapshots pass through it: 256 MiB for each GPU of the pod, and some to spare.
        object-store-memory: "1073741824"
      template:
        spec:
          terminationGracePeriodSeconds: 120
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: ray
              image: ckpt-service
              env:
                # The time for a last save, just under the grace period. Ray's default is 30 s.
                - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110" }
              resources:
                # 16Gi to train, and five shards of up to 6 GB to stage. See "Sizing" in the README.
                requests: { cpu: "8", memory: 48Gi, nvidia.com/gpu: 1 }
                limits: { cpu: "8", memory: 48Gi, nvidia.com/gpu: 1 }
