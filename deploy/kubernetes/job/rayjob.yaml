apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: finetune
spec:
  entrypoint: >-
    ckpt-service run s3://my-bucket/runs/finetune examples/finetune_hf.py:FineTune
    --gpu --workers 1:4 --steps 1000 --every-steps 100 --memory-every-steps 1 --keep-last 3
  # The job gets over lost workers by itself. A retry is for a lost head, and resumes from the URL.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec: {}
