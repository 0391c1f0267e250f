# One study on a cluster of its own, for KubeRay 1.5.1 or newer: `kubectl apply -f jobs/rayjob.yaml`.
# Change the lines marked CHANGE; see docs/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: pulmo-study
spec:
  entrypoint: pulmo run s3://lab/study.yaml  # CHANGE
  runtimeEnvYAML: |
    env_vars:
      PYTHONUNBUFFERED: "1"
      HF_HUB_DISABLE_PROGRESS_BARS: "1"
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image pulmo-ray:0.1.0  # CHANGE
              envFrom:
                - &bucket {secretRef: {name: pulmo-bucket}}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION
                - secretRef: {name: pulmo-hub, optional: true}  # HF_TOKEN. Workers never need it.
              resources:
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: [*bucket]
                resources:
                  limits: {cpu: "7", memory: 48Gi, nvidia.com/gpu: "1"}
      - groupName: decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: *image
                envFrom: [*bucket]
                resources:
                  limits: {cpu: "15", memory: 48Gi}
