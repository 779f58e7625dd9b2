# tollgate as a native sidecar in front of an API. Needs Kubernetes 1.30 or newer, and a Redis server.
# Set the two images, then:
#
#   kubectl create secret generic tollgate --from-literal=redis-url=redis://HOST:6379
#   kubectl apply -f sidecar.yaml
#   kubectl exec deploy/api -c tollgate -- tollgate keys create acme
apiVersion: v1
kind: ConfigMap
metadata:
  name: tollgate
data:
  proxy.toml: |
    [server]
    # Without a CPU limit, the default would be a thread for each core of the node.
    threads = 2
    # The CIDR range of your ingress controller's pods, so that tollgate uses each client's own IP address.
    # trusted_proxies = ["10.244.0.0/16"]

    # All replicas share their counters through Redis.
    [redis]
    url = "${file:/run/secrets/tollgate/redis-url}"

    [upstreams.api]
    url = "http://127.0.0.1:3000"

    [plans.default]
    limits = ["10/minute", "60/hour"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 3
  selector:
    matchLabels:
      app: api
  template:
    metadata:
      labels:
        app: api
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9880"
    spec:
      # Covers the API's preStop sleep and shutdown, then up to 25 s for tollgate's graceful shutdown.
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: tollgate
          image: registry.example.com/tollgate:0.1.0
          # This makes it a sidecar: it starts before the API, and stops after it.
          restartPolicy: Always
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9880 }
          startupProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /live, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            # Enough for the defaults of [caps] cache_size and held_bodies.
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            # Do not use subPath: the kubelet does not update such a mount when the ConfigMap changes.
            - { name: config, mountPath: /etc/tollgate, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/tollgate, readOnly: true }
            - { name: data, mountPath: /var/lib/tollgate }
      containers:
        # The API must listen only on 127.0.0.1:3000, or other pods can bypass tollgate.
        - name: api
          image: registry.example.com/api:1.0.0
          # The kubelet cannot reach the pod's loopback, so this probe runs inside the container.
          readinessProbe:
            exec:
              command: [wget, -q, -O, /dev/null, "http://127.0.0.1:3000/health"]
            periodSeconds: 5
          lifecycle:
            # Kubernetes stops the API first, so the API waits until the Service stops routing to this pod.
            preStop:
              sleep: { seconds: 10 }
      volumes:
        - name: config
          configMap: { name: tollgate }
        - name: secrets
          secret: { secretName: tollgate }
        # The snapshot and the usage spool. An emptyDir survives a container restart; a PersistentVolumeClaim also survives the pod.
        - name: data
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector:
    app: api
  ports:
    - { name: http, port: 80, targetPort: 8080 }
