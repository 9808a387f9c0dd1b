apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: opserve
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  # Without autoSelect, so that only an InferenceService that names this runtime gets it.
  supportedModelFormats:
    - name: onnx
      version: "1"
  protocolVersions: [v1, v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/opserve:0.1.0
      args:
        - serve
        - --port=8080
        - --grpc-port=9000
        - --models=/mnt/models
        - --model-name={{.Name}}
        - --store=/tmp/store
        - --shutdown-delay-s=5
        - --log-format=json
      ports:
        - containerPort: 8080
          protocol: TCP
      readinessProbe:
        # Of the model: the server is ready even when its only model is broken or missing.
        httpGet: {path: "/v2/models/{{.Name}}/ready", port: 8080}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
        - name: scratch
          mountPath: /tmp
  volumes:
    - name: scratch
      emptyDir: {}
