# A Ray cluster and two front ends, for the KubeRay operator. See docs/scaling.md.
# It needs the Secret `opserve`, and the two images built with WITH_RAY=1.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: opserve
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
    template:
      metadata:
        labels: {app.kubernetes.io/part-of: opserve}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        containers:
          - name: ray
            image: opserve-ray:cpu
            env: &ray-environment
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: opserve, key: ray-token}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              limits: {cpu: 2, memory: 4Gi}
            securityContext: &confined
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            # The operator's own probes need Ray's dashboard packages, which the image lacks.
            readinessProbe:
              tcpSocket: {port: 6379}
            livenessProbe:
              tcpSocket: {port: 6379}
              initialDelaySeconds: 60
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams:
        node-manager-port: "6380"
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: opserve}
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          containers:
            - name: ray
              image: opserve-ray:cpu
              env: *ray-environment
              resources:
                limits: {cpu: 8, memory: 16Gi}
              securityContext: *confined
              readinessProbe: &node-is-ready
                tcpSocket: {port: 6380}
              livenessProbe: &node-is-alive
                tcpSocket: {port: 6380}
                initialDelaySeconds: 60
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 64
      rayStartParams:
        num-cpus: "0"
        node-manager-port: "6380"
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: opserve}
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          containers:
            - name: ray
              image: opserve-ray:gpu
              env: *ray-environment
              resources:
                limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
              securityContext: *confined
              readinessProbe: *node-is-ready
              livenessProbe: *node-is-alive
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: opserve-front-end}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: opserve-front-end
        app.kubernetes.io/part-of: opserve
    spec:
      # Or the Service below would set OPSERVE_PORT to tcp://ADDRESS:8000.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75
      containers:
        - name: front-end
          image: opserve-ray:cpu
          # A front end needs a node beside it, which takes no work, and ends when the head does.
          command:
            - sh
            - -c
            - |
              while :; do
                ray start --block --address="$OPSERVE_RAY_ADDRESS" --num-cpus=0 --num-gpus=0
                sleep 2
              done &
              exec opserve serve
          env:
            - {name: OPSERVE_RAY_ADDRESS, value: "opserve-head-svc:6379"}
            - name: OPSERVE_API_KEYS
              valueFrom:
                secretKeyRef: {name: opserve, key: api-keys}
            - {name: RAY_AUTH_MODE, value: token}
            - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: opserve, key: ray-token}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: 4, memory: 16Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
          lifecycle:
            # Keep serving until the Service has stopped sending calls here.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: object-store, mountPath: /dev/shm}
      volumes:
        - name: object-store
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: opserve
spec:
  selector: {app.kubernetes.io/name: opserve-front-end}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Ray runs any code for whoever connects. Only these pods may; others reach the HTTP port alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: opserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: opserve}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: opserve}
    - ports:
        - {port: http}
