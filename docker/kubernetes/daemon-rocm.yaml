# Daemons that stay, one AMD GPU each. They expect a worker's token:
#   kubectl create secret generic tilepick-worker --from-literal=token=TOKEN
# For NVIDIA, use the image tilepick-cuda and the resource nvidia.com/gpu.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tilepick-daemon
spec:
  replicas: 1
  # There may be no spare GPU for a new pod to start on while the old one runs.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tilepick-daemon}
  template:
    metadata:
      labels: {app: tilepick-daemon}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        # Set this to the nodes' group that owns /dev/kfd: stat -c %g /dev/kfd
        supplementalGroups: [110]
      containers:
        - name: daemon
          image: tilepick-rocm:0.1.0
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
            limits: {amd.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tilepick}
      volumes:
        # The spool and the compile cache, which outlive a restart of the container.
        - {name: state, emptyDir: {}}
