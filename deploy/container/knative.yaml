# One function as a Knative service. Its code comes from a ConfigMap:
#   kubectl create configmap hello --from-file=function.py=hello.py
# For a function with packages, copy a folder into an image built from the same base.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: hello
spec:
  template:
    spec:
      # Manx runs calls side by side, so let them in.
      containerConcurrency: 64
      containers:
        - image: manx/runtime-python
          env:
            - name: MANX_FUNCTION
              value: /function/function.py
          readinessProbe:
            httpGet:
              path: /healthz
          securityContext:
            allowPrivilegeEscalation: false
            runAsNonRoot: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: code
              mountPath: /function
              readOnly: true
      volumes:
        - name: code
          configMap:
            name: hello
