{{- define "warmcell.restricted" -}}
pod:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  seccompProfile:
    type: Localhost
    localhostProfile: warmcell.json
container:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "warmcell.privileged" -}}
pod:
  runAsUser: 0
  runAsGroup: 0
container:
  privileged: true
  readOnlyRootFilesystem: true
{{- end }}
