{{- define "warmcell.name" -}}
{{- $name := ternary .Release.Name (printf "%s-warmcell" .Release.Name) (contains "warmcell" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "warmcell.selector" -}}
app.kubernetes.io/name: warmcell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "warmcell.metadata" -}}
name: {{ include "warmcell.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "warmcell.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "warmcell.autoscales" -}}
{{- if gt (int .Values.autoscaling.maxReplicas) (int .Values.replicas) }}true{{ end -}}
{{- end }}

{{/* A setting's value, as a variable has it. Numbers go through JSON, or a million would be 1e+06. */}}
{{- define "warmcell.text" -}}
{{- if kindIs "slice" . -}}
  {{- range $index, $item := . }}{{ if $index }},{{ end }}{{ include "warmcell.text" $item }}{{ end -}}
{{- else if kindIs "string" . -}}
  {{- . -}}
{{- else -}}
  {{- toJson . -}}
{{- end -}}
{{- end }}

{{/* The operator's settings, with the Service's names among the allowed hosts. */}}
{{- define "warmcell.variables" -}}
{{- $name := include "warmcell.name" . -}}
{{- $full := printf "%s.%s" $name .Release.Namespace -}}
{{- $hosts := list $name $full (printf "%s.svc" $full) (printf "%s.svc.cluster.local" $full) -}}
{{- with .Values.settings.allowed_hosts }}{{ $hosts = append $hosts . }}{{ end -}}
{{- range $setting, $value := set (deepCopy .Values.settings) "allowed_hosts" $hosts }}
{{- $variable := printf "WARMCELL_%s" (upper $setting) }}
{{- if has $setting (list "token" "host_key" "database_url") }}
  {{- fail (printf "settings.%s is secret: put it in the Secret, as %s" $setting $variable) }}
{{- else if has $setting (list "ip" "port" "advertise_url" "home" "state_dir") }}
  {{- fail (printf "settings.%s is the chart's to set: leave it out" $setting) }}
{{- else if hasPrefix "tls_" $setting }}
  {{- fail (printf "settings.%s: workers speak plain HTTP, so end TLS at your ingress" $setting) }}
{{- end }}
- name: {{ $variable }}
  value: {{ include "warmcell.text" $value | quote }}
{{- end }}
{{- end }}
