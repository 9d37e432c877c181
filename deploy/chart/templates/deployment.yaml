{{- $profile := include (printf "warmcell.%s" .Values.profile) . | fromYaml }}
{{- $base := printf "/%s" (trimAll "/" (.Values.settings.base_path | default "")) | trimSuffix "/" }}
{{- $drainGrace := dig "drain_grace" 30 .Values.settings | float64 | ceil | int }}
{{- $notice := 5 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmcell.metadata" . | nindent 2 }}
spec:
  {{- if not (include "warmcell.autoscales" .) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # A worker stops only when there is a new one to take its kernels.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 1800
  selector:
    matchLabels:
      {{- include "warmcell.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmcell.selector" . | nindent 8 }}
      annotations:
        # Or the emptyDir would keep a node from being scaled away.
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      automountServiceAccountToken: false
      # A Service called warmcell would set WARMCELL_PORT.
      enableServiceLinks: false
      # The Pod's own first process then reaps orphans, from outside the worker's cgroup.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ add $notice $drainGrace .Values.handoverSeconds }}
      securityContext:
        {{- mergeOverwrite $profile.pod .Values.securityContext | toYaml | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/arch" "amd64") .Values.nodeSelector | toYaml | nindent 8 }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "warmcell.selector" . | nindent 14 }}
      containers:
        - name: worker
          image: {{ required "set image to where you pushed what deploy/Containerfile builds" .Values.image | quote }}
          securityContext:
            {{- toYaml $profile.container | nindent 12 }}
          envFrom:
            - secretRef:
                name: {{ .Values.secret | quote }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: WARMCELL_ADVERTISE_URL
              value: http://$(POD_IP):8888
            {{- include "warmcell.variables" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8888}
          # Nothing is answered until templates have been fetched, or built. This allows half an hour.
          startupProbe:
            httpGet: {path: {{ $base }}/healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          # A restart costs running kernels their memory, so a busy worker gets two minutes.
          livenessProbe:
            httpGet: {path: {{ $base }}/healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: {{ $base }}/readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            # For every node to stop sending it new connections.
            preStop:
              sleep: {seconds: {{ $notice }}}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/warmcell}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
