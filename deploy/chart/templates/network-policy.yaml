{{- $workers := dict "podSelector" (dict "matchLabels" (include "warmcell.selector" . | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmcell.metadata" . | nindent 2 }}
spec:
  {{- toYaml $workers | nindent 2 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 8888}]
      from:
        {{- prepend (.Values.networkPolicy.from | default list) $workers | toYaml | nindent 8 }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - ports: [{port: 8888}]
      to:
        {{- list $workers | toYaml | nindent 8 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
