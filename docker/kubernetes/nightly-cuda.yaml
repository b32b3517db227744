# Borrows one NVIDIA GPU each night, for two hours at most, and gives it back when the queue is empty.
# It expects the same secret as daemon-rocm.yaml.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tilepick-nightly
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 7200
      backoffLimit: 2
      template:
        spec:
          restartPolicy: OnFailure
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
          containers:
            - name: daemon
              image: tilepick-cuda:0.1.0
              args: [daemon, --device, gpu, --exit-when-empty]
              env:
                - {name: TILEPICK_URL, value: "http://tilepick:8000"}
                - name: TILEPICK_TOKEN
                  valueFrom:
                    secretKeyRef: {name: tilepick-worker, key: token}
                - name: TILEPICK_NODE
                  valueFrom:
                    fieldRef: {fieldPath: spec.nodeName}
              resources:
                requests: {cpu: "8", memory: 8Gi}
                limits: {nvidia.com/gpu: 1}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: state, mountPath: /var/lib/tilepick}
          volumes:
            - {name: state, emptyDir: {}}
