# One training run on a cluster of its own, which is deleted afterwards. See docs/infrastructure.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dytag-yelp
spec:
  entrypoint: >-
    dytag train /opt/dytag/configs/dtgb/yelp.yaml
    data.path=s3://YOUR-BUCKET/datasets/yelp run.dir=s3://YOUR-BUCKET/runs/yelp
    cluster.device=cuda cluster.workers=8 cluster.cpus_per_worker=4 train.checkpoint_steps=500
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "60"
  # A retry makes a new cluster, and the run resumes from its last checkpoint.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 90
          containers:
            - name: ray-head
              image: dytag-dist:0.1.0
              envFrom:
                - secretRef:
                    name: dytag-storage
                    optional: true
              resources:
                requests: {cpu: "2", memory: 16Gi}
                limits: {cpu: "2", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 90
            securityContext:
              fsGroup: 1000
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              # Several GPUs a pod, so that their workers share one cache and one copy of the tables.
              - name: ray-worker
                image: dytag-dist:0.1.0
                envFrom:
                  - secretRef:
                      name: dytag-storage
                      optional: true
                resources:
                  requests: {cpu: "24", memory: 128Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "24", memory: 128Gi, nvidia.com/gpu: "4"}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: cache
                emptyDir: {}
