apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  # No `replicas`: every apply would undo the autoscaler's work.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Service links are variables named after Services, and OPSERVE_* variables are settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 70 # the shutdown delay, and 60 for an accepted request
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: opserve
      containers:
        - name: opserve
          image: opserve
          args: [serve, --grpc-port=8001, --shutdown-delay-s=5, --log-format=json]
          envFrom:
            - secretRef:
                name: opserve
          env:
            # Named, so that no pod starts without the shared store.
            - name: OPSERVE_STORE
              valueFrom:
                secretKeyRef:
                  name: opserve
                  key: OPSERVE_STORE
          ports:
            - name: http
              containerPort: 8000
            - name: grpc
              containerPort: 8001
          # The server listens at once and loads its models afterwards, so a slow load delays only readiness.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          # The server sizes its threads and workers by the limits.
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 1Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: scratch
              mountPath: /tmp
      volumes:
        # Uploads in progress, and the cached files of the store.
        - name: scratch
          emptyDir:
            sizeLimit: 20Gi
