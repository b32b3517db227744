# Stateless replicas. They expect a secret that names your PostgreSQL:
#   kubectl create secret generic tilepick-db --from-literal=url=postgresql://USER:PASSWORD@HOST/tilepick
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tilepick
spec:
  replicas: 2
  selector:
    matchLabels: {app: tilepick}
  template:
    metadata:
      labels: {app: tilepick}
    spec:
      automountServiceAccountToken: false
      # Otherwise the Service below would put TILEPICK_PORT and the like into the environment.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: tilepick-service:0.1.0
          env:
            - name: TILEPICK_DB
              valueFrom:
                secretKeyRef: {name: tilepick-db, key: url}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # /healthz, not /readyz: a replica that has lost the database still selects, and must keep its traffic.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: tilepick
spec:
  selector: {app: tilepick}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tilepick
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tilepick}
