{{- define "starsd.name" -}}
{{- $name := ternary .Release.Name (printf "%s-starsd" .Release.Name) (contains "starsd" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "starsd.selector" -}}
app.kubernetes.io/name: starsd
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "starsd.metadata" -}}
name: {{ include "starsd.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "starsd.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Values are quoted, since --set makes a number of "1", and a label must be text. */}}
{{- define "starsd.labels" -}}
{{- range $name, $value := . }}
{{ quote $name }}: {{ quote $value }}
{{- end }}
{{- end -}}

{{- define "starsd.kind" -}}
{{- if (.Values.stateVolume).enabled }}StatefulSet{{ else }}Deployment{{ end -}}
{{- end -}}

{{- define "starsd.rollingUpdate" -}}
{{- $update := dict "maxSurge" 1 "maxUnavailable" 0 -}}
{{- range $name, $_ := (.Values.resources).limits -}}
{{- if regexMatch "gpu|^nvidia.com/" $name -}}
{{- $update = dict "maxSurge" 0 "maxUnavailable" 1 -}}
{{- end -}}
{{- end -}}
{{- .Values.rollingUpdate | default $update | toJson -}}
{{- end -}}
