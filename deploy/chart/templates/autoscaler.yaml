{{- if include "warmcell.autoscales" . }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "warmcell.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "warmcell.name" . }}
  minReplicas: {{ max 1 .Values.replicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: warmcell_worker_load}
        target:
          type: AverageValue
          averageValue: {{ .Values.autoscaling.targetLoad | quote }}
  behavior:
    # Scaling down does not ask the disruption budget.
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
