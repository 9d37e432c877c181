# Required: where you pushed what deploy/Containerfile builds. Give each build a tag of its own.
image: ""
imagePullSecrets: []

# A Secret that you have made in the release's namespace. Each of its keys becomes a variable of every worker:
#   WARMCELL_DATABASE_URL  postgresql://...
#   WARMCELL_STORE_URL     s3://BUCKET/PREFIX
#   WARMCELL_HOST_KEY      what `warmcell cluster key` prints. Without it, no stored kernel can be read
#   WARMCELL_TOKEN         the admin's
#   AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, and for any S3 but Amazon's, AWS_ENDPOINT_URL
# Workers read it as they start, so follow a change with `kubectl rollout restart`.
secret: warmcell

# Any of warmcell's settings, by the names that its config file has. For example:
#   backend: gvisor
#   max_memory_mib: 16384
#   allowed_hosts: [kernels.example.com]   # the Service's own names are added
settings: {}

# restricted  The worker is not root and has no capabilities, and Pod Security's `restricted` level admits it.
#             Each node needs deploy/seccomp/warmcell.json in /var/lib/kubelet/seccomp. That lets the Pod make
#             user namespaces and mounts, which a runtime's default profile does not.
#             It gives up isolation between kernels: no VM has a cap of its own, so one can starve the others or
#             get the whole worker killed, and all jails run as the worker's user. It has no KVM either, unless
#             you ask a device plugin for it in `resources`.
# privileged  Each VM has its caps, each jail has a user of its own, and the node's KVM is used.
#             It gives up isolation from the node: the worker is root there, and so is whoever takes it over.
#             Choose it for owners who do not trust each other, and give it nodes of its own.
profile: restricted

# Added to the Pod's. Under `restricted`:
#   appArmorProfile: {type: Unconfined}   # where nodes have AppArmor, whose default profile refuses mounts.
#                                         # Pod Security admits that only at its `privileged` level
#   supplementalGroups: [993]             # the group of a device plugin's /dev/kvm
securityContext: {}

replicas: 2

# With a maxReplicas above `replicas`, workers are added to keep the mean of warmcell_worker_load at
# targetLoad. Something must scrape /metrics with the admin's token, and serve it as a custom metric of Pods.
autoscaling:
  maxReplicas: 0
  targetLoad: 0.7

# Each worker's. Keep the setting max_memory_mib within its memory. Its disk holds about 3 GiB of templates,
# and its kernels up to max_stored_mib.
resources:
  requests:
    cpu: 1
    memory: 8Gi
    ephemeral-storage: 20Gi

# The seconds that a stopping worker has to upload its running kernels, after the setting drain_grace.
# Allow for all of their memory. A kernel that is cut short keeps only the files of its last upload.
handoverSeconds: 300

networkPolicy:
  # Who may connect, beside other workers, as a NetworkPolicy's `from`. Add your ingress and your Prometheus.
  from:
    - podSelector: {} # any Pod in the release's namespace
  # If there are rules here, workers reach only each other, DNS and these. Allow PostgreSQL, S3, JupyterHub, what
  # kernels' doors lead to, and mirrors of Debian and PyPI if workers build templates or install packages.
  egress: []

# Under KVM or gVisor a kernel resumes only on the model of processor that it began on, so choose nodes of one.
nodeSelector: {}
tolerations: []
