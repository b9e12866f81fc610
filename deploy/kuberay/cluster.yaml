# A site's own Ray cluster. Its pods see the records, so it must run inside the institution.
#
# It expects the fedassay image in a registry of yours, the claims `records` and `fedassay-state`, a
# Secret `ray-token` with the key `token`, and a Secret `fedassay` with key.pem, node.toml, the study
# and its certificates. In node.toml:
#
#     [data]
#     ray = "site-head-svc:6379"
#     ray_token = "/etc/ray/token"
#
# The node must run on one of the cluster's machines:
#
#     kubectl exec HEAD_POD -- fedassay node /etc/fedassay/study.toml \
#         --config /etc/fedassay/node.toml --out /var/lib/fedassay/STUDY
#
# Ray's traffic between pods is not encrypted here. Use a network that encrypts it, or `ray_tls`.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: site
spec:
  rayVersion: "2.55.1"
  headGroupSpec:
    rayStartParams:
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      spec:
        automountServiceAccountToken: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 10001
          fsGroup: 10001
        containers:
          - name: head
            image: &image registry.example.org/fedassay:0.1.0
            env: &environment
              - { name: RAY_AUTH_MODE, value: token }
              - { name: OMP_NUM_THREADS, value: "1" }
              - name: RAY_AUTH_TOKEN
                valueFrom: { secretKeyRef: { name: ray-token, key: token } }
            resources: &resources
              limits: { cpu: "4", memory: 8Gi }
            # KubeRay's own probes need the dashboard, and a program that the image lacks.
            readinessProbe: &alive
              exec: { command: [python, -c, "import psutil; assert 'raylet' in [p.name() for p in psutil.process_iter()]"] }
              initialDelaySeconds: 30
              timeoutSeconds: 10
            livenessProbe: *alive
            volumeMounts:
              - { name: configuration, mountPath: /etc/fedassay, readOnly: true }
              - { name: token, mountPath: /etc/ray, readOnly: true }
              - { name: records, mountPath: /srv/records, readOnly: true }
              - { name: state, mountPath: /var/lib/fedassay }
        volumes:
          - { name: configuration, secret: { secretName: fedassay, defaultMode: 288 } } # 0440
          - { name: token, secret: { secretName: ray-token, defaultMode: 288 } }
          - { name: records, persistentVolumeClaim: { claimName: records } }
          - { name: state, persistentVolumeClaim: { claimName: fedassay-state } }
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: worker
              image: *image
              env: *environment
              resources: *resources
              readinessProbe: *alive
              livenessProbe: *alive
---
# The cluster's pods reach one another, DNS, and the study's three ports. Nothing else reaches them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: site
spec:
  podSelector:
    matchLabels: { ray.io/cluster: site }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { ray.io/cluster: site }
  egress:
    - to:
        - podSelector:
            matchLabels: { ray.io/cluster: site }
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
      ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - to:
        - ipBlock: { cidr: 192.0.2.0/24 } # Replace with the coordinator, validator and dealer.
      ports: [{ port: 7443, endPort: 7445, protocol: TCP }]
