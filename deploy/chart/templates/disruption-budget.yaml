apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warmcell.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "warmcell.selector" . | nindent 6 }}
