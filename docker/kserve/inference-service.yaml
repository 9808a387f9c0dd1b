apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
spec:
  predictor:
    model:
      runtime: opserve
      modelFormat:
        name: onnx
      protocolVersion: v2
      # A folder with model.onnx, a spec as model.json, numbered versions, or a Triton repository.
      storageUri: pvc://models/iris
      # KServe routes one port. To serve gRPC in place of REST, add:
      # ports: [{name: h2c, containerPort: 9000, protocol: TCP}]
