# Three nodes. The image is the one that deploy/container/Dockerfile builds. Before applying this:
#   kubectl create secret generic manx --from-literal=MANX_ETCD=http://USER:PASSWORD@etcd:2379 \
#       --from-literal=MANX_REDIS=redis://:PASSWORD@redis:6379/0
# Afterwards, for the first key:
#   kubectl exec manx-0 -- cat /data/auth
apiVersion: v1
kind: ConfigMap
metadata:
  name: manx
data:
  manx.toml: |
    # Take this out if anything but these nodes writes to Redis.
    storage.cache = true
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: manx
spec:
  serviceName: manx-nodes
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: manx
  template:
    metadata:
      labels:
        app: manx
    spec:
      automountServiceAccountToken: false
      # Longer than server.drain_seconds.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: manx
      containers:
        - name: manx
          image: manx/runtime-python
          # A pod's host name is its node's name, and its address is the one that reaches etcd.
          command: [/usr/bin/manx, serve, --listen, "0.0.0.0:3233", --peer-listen, "0.0.0.0:3234"]
          args: [--config, /etc/manx/manx.toml]
          env:
            - name: MANX_DATA_DIR
              value: /data
          envFrom:
            - secretRef:
                name: manx
          ports:
            - name: api
              containerPort: 3233
            - name: nodes
              containerPort: 3234
          readinessProbe:
            periodSeconds: 1
            httpGet:
              path: /healthz
              port: api
          # The functions' sandbox needs namespaces, mounts and cgroups of its own.
          securityContext:
            privileged: true
            runAsUser: 0
          volumeMounts:
            - name: data
              mountPath: /data
            - name: config
              mountPath: /etc/manx
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: manx
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
---
apiVersion: v1
kind: Service
metadata:
  name: manx
spec:
  selector:
    app: manx
  ports:
    - name: api
      port: 3233
---
apiVersion: v1
kind: Service
metadata:
  name: manx-nodes
spec:
  clusterIP: None
  selector:
    app: manx
  ports:
    - name: nodes
      port: 3234
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: manx
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: manx
